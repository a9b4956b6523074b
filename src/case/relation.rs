//! The relation table: what two runs differ in, and how alike they should be.
//!
//! All relations compare the same positions: the scored ones up to which both runs' chunks hold the same tokens.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::knob::Knob;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Expect {
    /// No bit of any logit may differ
    Identical,
    /// Logits may differ by rounding
    Close,
}

impl fmt::Display for Expect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Expect::Identical { "identical" } else { "close" })
    }
}

macro_rules! relations {
    ($($relation:ident $name:literal $expect:ident [$($knob:ident)*] $help:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Relation { $(#[serde(rename = $name)] $relation),* }

        impl Relation {
            pub const ALL: &[Relation] = &[$(Relation::$relation),*];

            pub fn name(self) -> &'static str {
                match self { $(Relation::$relation => $name),* }
            }

            pub fn expect(self) -> Expect {
                match self { $(Relation::$relation => Expect::$expect),* }
            }

            /// The knobs that it may vary.
            pub fn knobs(self) -> &'static [Knob] {
                match self { $(Relation::$relation => &[$(Knob::$knob),*]),* }
            }

            pub fn help(self) -> &'static str {
                match self { $(Relation::$relation => $help),* }
            }
        }
    };
}

relations! {
    Given "given" Identical [] "the two sides that `--a` and `--b` name"
    Repeat "repeat" Identical [] "the same side again, in another process"
    History "history" Identical [] "a fresh context against one that has been used and cleared"
    Future "future" Identical [] "only tokens after some position change"
    Neighbour "neighbour" Identical [] "only the other sequences' text changes"
    Sync "sync" Identical [Batch] "one large batch against one decode call a ubatch"
    Threads "threads" Identical [Threads BatchThreads] "the number of threads"
    Ubatch "ubatch" Close [Ubatch] "the ubatch size"
    Sequences "sequences" Close [Batch] "the number of chunks decoded together"
    FlashAttention "flash-attention" Close [FlashAttention] "flash attention off and on"
    CacheType "cache-type" Close [CacheK CacheV] "the types of the K and V caches"
    UnifiedCache "unified-cache" Close [UnifiedCache] "a cache for each sequence against one for all"
    FullWindow "full-window" Close [FullWindow] "the small sliding-window cache against the full one"
    Repack "repack" Close [NoRepack] "repacked weights against the file's layout"
    Fusion "fusion" Close [NoCpuFusion NoCudaFusion NoVulkanFusion NoMetalFusion] "fused operations off and on"
    GraphReuse "graph-reuse" Close [NoGraphReuse] "graph reuse off and on"
    CudaGraphs "cuda-graphs" Close [NoCudaGraphs] "CUDA graphs off and on"
    Device "device" Close [Devices] "a device against the CPU"
    Offload "offload" Close [GpuLayers NoCacheOffload NoOpOffload NoHost] "all of the work on a device against some"
    Split "split" Close [TensorSplit SplitMode MainGpu] "how the model is spread over devices"
    Override "override" Close [OverrideTensor CpuExperts CpuExpertLayers] "some tensors moved elsewhere"
    Irregular "irregular" Close [] "irregular batch sizes against even ones"
    Stepwise "stepwise" Close [] "token by token after a prompt, against one batch"
    Redo "redo" Close [] "decode, remove and decode again"
    Copy "copy" Close [] "go on in a copy of the sequence"
    Restore "restore" Close [] "go on after saving and restoring the sequence's state"
    Interleave "interleave" Close [] "share each call with another sequence"
    Shift "shift" Close [] "decode at later positions, then shift back"
}

impl Relation {
    /// The relations that derive side B from side A.
    pub fn derived() -> &'static [Relation] {
        &Relation::ALL[1..]
    }

    pub fn is_route(self) -> bool {
        self >= Relation::Irregular
    }
}

impl FromStr for Relation {
    type Err = String;

    fn from_str(name: &str) -> Result<Relation, String> {
        Relation::derived().iter().copied().find(|relation| relation.name() == name).ok_or_else(|| {
            let names: Vec<_> = Relation::derived().iter().map(|relation| relation.name()).collect();
            format!("the relations are {}", names.join(", "))
        })
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
