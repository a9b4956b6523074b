//! The relation table: what two runs differ in, and how alike they should be.
//!
//! All relations compare the same positions: the scored ones that should have seen the same tokens.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::knob_table::{Knob, SWITCHED};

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

/// What a relation needs of a build, beyond its knobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    Device,
    TwoDevices,
    Preludes,
    /// Side B is audited.
    Tracing,
    /// Side B takes a route, and side A its reference.
    Routes,
    /// The same, through llama-server.
    Server,
}

/// How many chunks a relation's cases decode together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Together {
    Any,
    One,
    Several,
}

#[derive(Debug)]
pub struct RelationSpec {
    pub expect: Expect,
    /// The knobs that it may vary.
    pub knobs: &'static [Knob],
    pub needs: Needs,
    pub together: Together,
    /// How often it is drawn. Some set nearly all of a build's work against other code or another past, and the rest
    /// one feature.
    pub weight: f64,
    pub help: &'static str,
}

const fn relation(expect: Expect, knobs: &'static [Knob], help: &'static str) -> RelationSpec {
    RelationSpec { expect, knobs, needs: Needs::Nothing, together: Together::Any, weight: 1.0, help }
}

const fn route(help: &'static str) -> RelationSpec {
    relation(Expect::Close, &[], help).needs(Needs::Routes).together(Together::One)
}

impl RelationSpec {
    const fn needs(self, needs: Needs) -> RelationSpec {
        RelationSpec { needs, ..self }
    }

    const fn together(self, together: Together) -> RelationSpec {
        RelationSpec { together, ..self }
    }

    const fn weight(self, weight: f64) -> RelationSpec {
        RelationSpec { weight, ..self }
    }
}

macro_rules! relations {
    ($($relation:ident $name:literal = $spec:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Relation { $(#[serde(rename = $name)] $relation),* }

        impl Relation {
            pub const ALL: &[Relation] = &[$(Relation::$relation),*];

            pub fn name(self) -> &'static str {
                match self { $(Relation::$relation => $name),* }
            }
        }

        static TABLE: &[RelationSpec] = {
            use Expect::{Close, Identical};
            use Knob::*;
            use Needs::{Device, Preludes, Tracing, TwoDevices};
            use Together::{One, Several};
            &[$($spec),*]
        };
    };
}

relations! {
    Given "given" = relation(Identical, &[], "the two sides that `--a` and `--b` name");
    Repeat "repeat" = relation(Identical, &[], "the same side again, in another process");
    History "history" =
        relation(Identical, &[], "a fresh context against one that has been used and cleared").needs(Preludes).weight(2.0);
    Future "future" = relation(Identical, &[], "only tokens after some position change");
    Neighbour "neighbour" = relation(Identical, &[], "only the other sequences' text changes").together(Several);
    Sync "sync" = relation(Identical, &[Batch], "one large batch against one decode call a ubatch").together(One);
    Threads "threads" = relation(Identical, &[Threads, BatchThreads], "the number of threads").weight(3.0);
    Ubatch "ubatch" = relation(Close, &[Ubatch], "the ubatch size").weight(3.0);
    Sequences "sequences" = relation(Close, &[Batch], "the number of chunks decoded together").together(Several);
    FlashAttention "flash-attention" = relation(Close, &[FlashAttention], "flash attention off and on");
    CacheType "cache-type" = relation(Close, &[CacheK, CacheV], "the types of the K and V caches");
    UnifiedCache "unified-cache" =
        relation(Close, &[UnifiedCache], "a cache for each sequence against one for all").together(Several);
    FullWindow "full-window" = relation(Close, &[FullWindow], "the small sliding-window cache against the full one");
    Repack "repack" = relation(Close, &[NoRepack], "repacked weights against the file's layout");
    Fusion "fusion" =
        relation(Close, &[NoCpuFusion, NoCudaFusion, NoVulkanFusion, NoMetalFusion], "fused operations off and on");
    Switch "switch" = relation(Close, &SWITCHED, "one of the other switches that keep the meaning");
    GraphReuse "graph-reuse" = relation(Close, &[NoGraphReuse], "graph reuse off and on");
    CudaGraphs "cuda-graphs" = relation(Close, &[NoCudaGraphs], "CUDA graphs off and on").needs(Device).weight(2.0);
    Device "device" = relation(Close, &[Devices], "a device against the CPU").needs(Device).weight(3.0);
    Offload "offload" =
        relation(Close, &[GpuLayers, NoCacheOffload, NoOpOffload, NoHost], "all of the work on a device against some")
            .needs(Device);
    Split "split" =
        relation(Close, &[TensorSplit, SplitMode, MainGpu], "how the model is spread over devices").needs(TwoDevices);
    Override "override" =
        relation(Close, &[OverrideTensor, CpuExperts, CpuExpertLayers], "some tensors moved elsewhere").needs(Device);
    Plainest "plainest" =
        relation(Close, &[Batch, Ubatch, FlashAttention, UnifiedCache, FullWindow], "all of these at once, against the plainest way");
    Irregular "irregular" = route("irregular batch sizes against even ones");
    Stepwise "stepwise" = route("token by token after a prompt, against one batch");
    Redo "redo" = route("decode, remove and decode again");
    Copy "copy" = route("go on in a copy of the sequence");
    Restore "restore" = route("go on after saving and restoring the sequence's state");
    Interleave "interleave" = route("share each call with another sequence");
    Shift "shift" = route("decode at later positions, then shift back");
    Slots "slots" =
        route("a long route over several sequences, as a server's slots take, against one plain decode").weight(3.0);
    Server "server" =
        route("a history of requests to llama-server, against one request alone on a fresh server").needs(Needs::Server);
    Kernels "kernels" =
        relation(Close, &[], "each operation against exact arithmetic, on side B").needs(Tracing).weight(2.0);
    BatchCalls "batch-calls" = relation(Identical, &[BatchCalls], "`llama_decode` against the calls that replace it");
    CpuVariant "cpu-variant" =
        relation(Close, &[CpuVariant], "two variants of the CPU backend that this processor can run").weight(3.0);
}

impl Relation {
    pub fn spec(self) -> &'static RelationSpec {
        &TABLE[self as usize]
    }

    pub fn expect(self) -> Expect {
        self.spec().expect
    }

    pub fn knobs(self) -> &'static [Knob] {
        self.spec().knobs
    }

    pub fn help(self) -> &'static str {
        self.spec().help
    }

    /// The relations that derive side B from side A.
    pub fn derived() -> &'static [Relation] {
        &Relation::ALL[1..]
    }

    pub fn is_route(self) -> bool {
        matches!(self.spec().needs, Needs::Routes | Needs::Server)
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
