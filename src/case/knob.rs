//! The knob table. Parsing, mutation, shrinking, printing and docs/knobs.md all derive from it.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::limits::{MAX_CHUNK_TOKENS, MAX_THREADS};

/// The values that a knob takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Count {
        min: u32,
        max: u32,
    },
    Choice(&'static [&'static str]),
    /// Its flags take no value and mean `on`; those in `off` mean the opposite.
    Toggle {
        off: &'static [&'static str],
    },
    Number,
    /// A comma-separated list. When it `accumulates`, a repeated flag adds to it.
    List {
        accumulates: bool,
    },
    /// An environment variable, which exists where a backend of this name does.
    Switch {
        backend: &'static str,
    },
}

/// What must be made anew when a knob changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Run,
    Context,
    Model,
    Process,
}

/// How the search gives a value to a knob that isn't pinned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Draw {
    /// It changes the right answer, or names hardware, so only the user sets it.
    Never,
    /// Drawn together with the other batching knobs.
    Batching,
    Threads,
    /// Drawn together with the other placement knobs, where the build has a device.
    Placement,
    /// One of these values in `percent` of cases, and otherwise the simplest.
    Sometimes {
        percent: u32,
        values: &'static [&'static str],
    },
}

#[derive(Debug)]
pub struct Spec {
    /// The key in stored files and in the adapter.
    pub name: &'static str,
    /// Spellings; the first is the one printed.
    pub flags: &'static [&'static str],
    pub kind: Kind,
    /// llama-perplexity's default, where that doesn't depend on the build, model or machine.
    pub default: Option<&'static str>,
    /// The value that the shrinker heads for, where that isn't the default.
    pub simplest: Option<&'static str>,
    pub scope: Scope,
    pub draw: Draw,
    /// For docs/knobs.md, which a test keeps in step.
    #[cfg_attr(not(test), allow(dead_code))]
    pub help: &'static str,
}

const CACHE_TYPES: &[&str] = &["f16", "f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"];
// F32 is listed often, because it leaves the least noise for a fault to hide in.
const DRAWN_CACHE_TYPES: &[&str] =
    &["f32", "f32", "f32", "f32", "f32", "bf16", "q8_0", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"];

const fn flag(
    name: &'static str,
    flags: &'static [&'static str],
    kind: Kind,
    scope: Scope,
    help: &'static str,
) -> Spec {
    Spec { name, flags, kind, default: None, simplest: None, scope, draw: Draw::Never, help }
}

const fn switch(name: &'static str, backend: &'static str, help: &'static str) -> Spec {
    flag(name, &[], Kind::Switch { backend }, Scope::Process, help)
}

const fn count(min: u32, max: u32) -> Kind {
    Kind::Count { min, max }
}

const fn toggle(off: &'static [&'static str]) -> Kind {
    Kind::Toggle { off }
}

const fn list(accumulates: bool) -> Kind {
    Kind::List { accumulates }
}

impl Spec {
    const fn default(self, value: &'static str) -> Spec {
        Spec { default: Some(value), ..self }
    }

    const fn simplest(self, value: &'static str) -> Spec {
        Spec { simplest: Some(value), ..self }
    }

    const fn drawn(self, draw: Draw) -> Spec {
        Spec { draw, ..self }
    }

    const fn sometimes(self, percent: u32, values: &'static [&'static str]) -> Spec {
        self.drawn(Draw::Sometimes { percent, values })
    }
}

macro_rules! knobs {
    ($($knob:ident = $spec:expr;)*) => {
        /// One setting that can vary: a llama.cpp flag, or one of its environment switches.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Knob { $($knob),* }

        impl Knob {
            pub const ALL: &[Knob] = &[$(Knob::$knob),*];
        }

        static TABLE: &[Spec] = {
            use Draw::{Batching, Placement, Threads};
            use Kind::{Choice, Number};
            use Scope::{Context, Model, Run};
            &[$($spec),*]
        };
    };
}

knobs! {
    Chunk = flag("ctx-size", &["-c", "--ctx-size"], count(3, MAX_CHUNK_TOKENS), Context, "tokens in a chunk")
        .default("512").drawn(Batching);
    Batch = flag("batch-size", &["-b", "--batch-size"], count(1, MAX_CHUNK_TOKENS), Context,
        "tokens in a decode call; `-b` / `-c` is the number of sequences").default("2048").drawn(Batching);
    Ubatch = flag("ubatch-size", &["-ub", "--ubatch-size"], count(1, MAX_CHUNK_TOKENS), Context,
        "tokens in one pass through the model").default("512").drawn(Batching);
    Chunks = flag("chunks", &["--chunks"], count(1, u32::MAX), Run, "most chunks to score").drawn(Batching);
    Threads = flag("threads", &["-t", "--threads"], count(1, MAX_THREADS), Context,
        "threads for a ubatch of one token; one a core by default").simplest("1").drawn(Threads);
    BatchThreads = flag("threads-batch", &["-tb", "--threads-batch"], count(1, MAX_THREADS), Context,
        "threads for a larger ubatch; follows `-t`").drawn(Threads);
    // `auto` means different things in different builds, so it is not the simplest.
    FlashAttention = flag("flash-attn", &["-fa", "--flash-attn"], Choice(&["off", "on", "auto"]), Context,
        "flash attention").default("auto").simplest("off").sometimes(50, &["on"]);
    CacheK = flag("cache-type-k", &["-ctk", "--cache-type-k"], Choice(CACHE_TYPES), Context, "type of the K cache")
        .default("f16").sometimes(40, DRAWN_CACHE_TYPES);
    CacheV = flag("cache-type-v", &["-ctv", "--cache-type-v"], Choice(CACHE_TYPES), Context, "type of the V cache")
        .default("f16").sometimes(40, DRAWN_CACHE_TYPES);
    UnifiedCache = flag("kv-unified", &["-kvu", "--kv-unified"], toggle(&["-no-kvu", "--no-kv-unified"]), Context,
        "one cache for all sequences").default("off").sometimes(30, &["on"]);
    FullWindow = flag("swa-full", &["--swa-full"], toggle(&[]), Context, "full-size sliding-window cache")
        .default("off").sometimes(30, &["on"]);
    NoRepack = flag("no-repack", &["--no-repack", "-nr"], toggle(&["--repack"]), Model,
        "keep weights in the file's layout").default("off").sometimes(15, &["on"]);
    NoMmap = flag("no-mmap", &["--no-mmap"], toggle(&["--mmap"]), Model,
        "read the model instead of mapping it; `--load-mode` sets it too").default("off").sometimes(3, &["on"]);

    Devices = flag("device", &["-dev", "--device"], list(false), Model, "devices to use, or `none`").drawn(Placement);
    GpuLayers = flag("gpu-layers", &["-ngl", "--gpu-layers", "--n-gpu-layers"], count(0, 1_000_000), Model,
        "layers on devices; `all` and `auto` are understood").drawn(Placement);
    SplitMode = flag("split-mode", &["-sm", "--split-mode"], Choice(&["layer", "none", "row", "tensor"]), Model,
        "how a model is split across devices").default("layer").drawn(Placement);
    TensorSplit = flag("tensor-split", &["-ts", "--tensor-split"], list(false), Model, "each device's share")
        .drawn(Placement);
    MainGpu = flag("main-gpu", &["-mg", "--main-gpu"], count(0, 255), Model, "the device for `-sm none`")
        .default("0").drawn(Placement);
    OverrideTensor = flag("override-tensor", &["-ot", "--override-tensor"], list(true), Model,
        "`PATTERN=BUFFER`: where matching tensors go").drawn(Placement);
    CpuExperts = flag("cpu-moe", &["-cmoe", "--cpu-moe"], toggle(&[]), Model, "keep all experts on the CPU")
        .default("off").drawn(Placement);
    CpuExpertLayers = flag("n-cpu-moe", &["-ncmoe", "--n-cpu-moe"], count(0, 1024), Model,
        "keep the first layers' experts on the CPU").default("0").drawn(Placement);
    NoCacheOffload = flag("no-kv-offload", &["-nkvo", "--no-kv-offload"], toggle(&["-kvo", "--kv-offload"]), Context,
        "keep the cache on the CPU").default("off").drawn(Placement);
    NoOpOffload = flag("no-op-offload", &["--no-op-offload"], toggle(&["--op-offload"]), Context,
        "never send work on CPU weights to a device").default("off").drawn(Placement);
    NoHost = flag("no-host", &["--no-host"], toggle(&[]), Model, "don't use a device's pinned host buffers")
        .default("off").drawn(Placement);

    OverrideKv = flag("override-kv", &["--override-kv"], list(true), Model, "`KEY=TYPE:VALUE`: replace model metadata");
    RopeScaling = flag("rope-scaling", &["--rope-scaling"], Choice(&["none", "linear", "yarn"]), Context,
        "RoPE scaling method");
    RopeScale = flag("rope-scale", &["--rope-scale"], Number, Context, "RoPE context scale");
    RopeFreqBase = flag("rope-freq-base", &["--rope-freq-base"], Number, Context, "RoPE base frequency");
    RopeFreqScale = flag("rope-freq-scale", &["--rope-freq-scale"], Number, Context, "RoPE frequency scale");
    YarnOrigCtx = flag("yarn-orig-ctx", &["--yarn-orig-ctx"], count(0, u32::MAX), Context, "YaRN original context");
    YarnExtFactor = flag("yarn-ext-factor", &["--yarn-ext-factor"], Number, Context, "YaRN extrapolation mix");
    YarnAttnFactor = flag("yarn-attn-factor", &["--yarn-attn-factor"], Number, Context, "YaRN attention scale");
    YarnBetaSlow = flag("yarn-beta-slow", &["--yarn-beta-slow"], Number, Context, "YaRN high correction");
    YarnBetaFast = flag("yarn-beta-fast", &["--yarn-beta-fast"], Number, Context, "YaRN low correction");

    NoGraphReuse = switch("LLAMA_GRAPH_REUSE_DISABLE", "CPU", "build the graph anew for each ubatch").sometimes(3, &["1"]);
    NoAttentionRotation = switch("LLAMA_ATTN_ROT_DISABLE", "CPU", "don't rotate a quantized cache");
    NoCpuFusion = switch("GGML_CPU_DISABLE_FUSION", "CPU", "don't fuse CPU operations").sometimes(2, &["1"]);
    NoCudaGraphs = switch("GGML_CUDA_DISABLE_GRAPHS", "CUDA", "don't capture CUDA graphs").sometimes(2, &["1"]);
    NoCudaFusion = switch("GGML_CUDA_DISABLE_FUSION", "CUDA", "don't fuse CUDA kernels").sometimes(1, &["1"]);
    NoCudaPinning = switch("GGML_CUDA_NO_PINNED", "CUDA", "don't pin host memory");
    CudaGraphOptimizer = switch("GGML_CUDA_GRAPH_OPT", "CUDA", "run branches of the graph on several streams");
    CudaDevices = switch("GGML_CUDA_DEVICES", "CUDA", "number of devices to present, virtual ones too").drawn(Placement);
    NoVulkanFusion = switch("GGML_VK_DISABLE_FUSION", "Vulkan", "don't fuse Vulkan shaders").sometimes(1, &["1"]);
    NoVulkanAsync = switch("GGML_VK_DISABLE_ASYNC", "Vulkan", "wait for each Vulkan submission");
    NoVulkanReordering = switch("GGML_VK_DISABLE_GRAPH_OPTIMIZE", "Vulkan", "don't reorder the Vulkan graph");
    NoVulkanCoopmat = switch("GGML_VK_DISABLE_COOPMAT", "Vulkan", "don't use cooperative matrices");
    NoVulkanF16 = switch("GGML_VK_DISABLE_F16", "Vulkan", "don't compute in F16");
    VulkanDevices = switch("GGML_VK_VISIBLE_DEVICES", "Vulkan", "Vulkan devices to present");
    NoMetalFusion = switch("GGML_METAL_FUSION_DISABLE", "Metal", "don't fuse Metal kernels").sometimes(1, &["1"]);
    NoMetalConcurrency = switch("GGML_METAL_CONCURRENCY_DISABLE", "Metal", "run Metal kernels in turn");
}

const MAX_VALUE_BYTES: usize = 16 * 1024;

impl Knob {
    pub fn spec(self) -> &'static Spec {
        &TABLE[self as usize]
    }

    pub fn named(name: &str) -> Option<Knob> {
        Knob::ALL.iter().copied().find(|knob| knob.spec().name == name)
    }

    pub fn is_switch(self) -> bool {
        matches!(self.spec().kind, Kind::Switch { .. })
    }

    /// Whether it says which devices exist, rather than how they are used.
    pub fn presents_devices(self) -> bool {
        matches!(self, Knob::CudaDevices | Knob::VulkanDevices)
    }

    /// The flag or variable that people know it by.
    pub fn spelling(self) -> &'static str {
        self.spec().flags.first().unwrap_or(&self.spec().name)
    }

    /// `None` means that leaving the knob unset is simplest.
    pub fn simplest(self) -> Option<&'static str> {
        self.spec().simplest.or(self.spec().default)
    }

    /// Checks a value, and returns its one canonical spelling.
    pub fn canonical(self, value: &str) -> Result<String, String> {
        let refuse = |wanted: String| Err(format!("{} takes {wanted}, not {value:?}", self.spelling()));
        match self.spec().kind {
            _ if value.len() > MAX_VALUE_BYTES => Err(format!("{} takes at most 16 kB", self.spelling())),
            Kind::Count { min, max } => match value.parse::<u32>() {
                Ok(number) if (min..=max).contains(&number) => Ok(number.to_string()),
                _ => refuse(format!("a whole number from {min} to {max}")),
            },
            Kind::Choice(choices) if !choices.contains(&value) => refuse(format!("one of {}", choices.join(", "))),
            Kind::Toggle { .. } if value != "on" && value != "off" => refuse("on or off".into()),
            Kind::Number if !value.parse::<f32>().is_ok_and(f32::is_finite) => refuse("a number".into()),
            Kind::List { .. } if value.split(',').any(str::is_empty) || value.contains(char::is_control) => {
                refuse("a comma-separated list".into())
            }
            // Stored files may set switches, so none can hold a path.
            Kind::Switch { .. }
                if value.is_empty() || !value.chars().all(|c| c.is_ascii_alphanumeric() || c == ',') =>
            {
                refuse("letters, digits and commas".into())
            }
            _ => Ok(value.to_owned()),
        }
    }
}

impl Serialize for Knob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.spec().name)
    }
}

impl<'de> Deserialize<'de> for Knob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Knob::named(&name).ok_or_else(|| serde::de::Error::custom(format!("unknown knob {name:?}")))
    }
}
