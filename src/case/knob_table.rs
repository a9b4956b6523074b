//! The knob table. Parsing, drawing, shrinking, the binding, repro.c and docs/knobs.md all derive from it.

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
    /// A switch that keeps the meaning, which the `switch` relation sets to this value.
    Switched(&'static str),
    /// Only its own relation sets it, to this value.
    Compared(&'static str),
    /// One of these values in `percent` of cases, and otherwise the simplest.
    Sometimes {
        percent: u32,
        values: &'static [&'static str],
    },
}

/// How a knob's value becomes that of a field in llama.h's parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conversion {
    Integer,
    Float,
    Reciprocal,
    TrueIfOn,
    FalseIfOn,
    /// The constant whose name is this, then the choice in capitals.
    Constant(&'static str),
}

#[derive(Debug)]
pub struct Spec {
    /// The key in stored files, and in messages to a worker.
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
    /// Whether a side may set it on a build that lacks it, as it may any variable that is no knob.
    pub may_be_lacking: bool,
    /// The field that it sets, among the parameters of its scope. A flag without one is written out in
    /// worker/binding/parameters.rs and in report/settings.rs.
    pub field: Option<(&'static str, Conversion)>,
    /// For docs/knobs.md, which a test keeps in step.
    #[cfg_attr(not(test), allow(dead_code))]
    pub help: &'static str,
}

/// What `-cmoe` keeps on the CPU.
pub const EXPERT_TENSORS: &str = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps";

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
    Spec {
        name,
        flags,
        kind,
        default: None,
        simplest: None,
        scope,
        draw: Draw::Never,
        may_be_lacking: false,
        field: None,
        help,
    }
}

const fn switch(name: &'static str, backend: &'static str, help: &'static str) -> Spec {
    flag(name, &[], Kind::Switch { backend }, Scope::Process, help)
}

/// One that leaves the right answer as it is, but for rounding.
const fn switched(name: &'static str, value: &'static str, backend: &'static str, help: &'static str) -> Spec {
    Spec { may_be_lacking: true, draw: Draw::Switched(value), ..switch(name, backend, help) }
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

    const fn sets(self, field: &'static str, conversion: Conversion) -> Spec {
        Spec { field: Some((field, conversion)), ..self }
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
            use Conversion::{Constant, FalseIfOn, Float, Integer, Reciprocal, TrueIfOn};
            use Draw::{Batching, Placement, Switched, Threads};
            use Kind::{Choice, Number};
            use Scope::{Context, Model, Run};
            &[$($spec),*]
        };
    };
}

knobs! {
    Chunk = flag("ctx-size", &["-c", "--ctx-size"], count(3, MAX_CHUNK_TOKENS), Context, "tokens in a chunk")
        .default("512").drawn(Batching).sets("n_ctx", Integer);
    Batch = flag("batch-size", &["-b", "--batch-size"], count(1, MAX_CHUNK_TOKENS), Context,
        "tokens in a decode call; `-b` / `-c` is the number of sequences").default("2048").drawn(Batching)
        .sets("n_batch", Integer);
    Ubatch = flag("ubatch-size", &["-ub", "--ubatch-size"], count(1, MAX_CHUNK_TOKENS), Context,
        "tokens in one pass through the model").default("512").drawn(Batching).sets("n_ubatch", Integer);
    Chunks = flag("chunks", &["--chunks"], count(1, u32::MAX), Run, "most chunks to score").drawn(Batching);
    Threads = flag("threads", &["-t", "--threads"], count(1, MAX_THREADS), Context,
        "threads for a ubatch of one token; one a core by default").simplest("1").drawn(Threads)
        .sets("n_threads", Integer);
    BatchThreads = flag("threads-batch", &["-tb", "--threads-batch"], count(1, MAX_THREADS), Context,
        "threads for a larger ubatch; follows `-t`").drawn(Threads).sets("n_threads_batch", Integer);
    // `auto` means different things in different builds, so it is not the simplest.
    FlashAttention = flag("flash-attn", &["-fa", "--flash-attn"], Choice(&["off", "on", "auto"]), Context,
        "flash attention").default("auto").simplest("off").sometimes(50, &["on"]);
    CacheK = flag("cache-type-k", &["-ctk", "--cache-type-k"], Choice(CACHE_TYPES), Context, "type of the K cache")
        .default("f16").sometimes(40, DRAWN_CACHE_TYPES).sets("type_k", Constant("GGML_TYPE_"));
    CacheV = flag("cache-type-v", &["-ctv", "--cache-type-v"], Choice(CACHE_TYPES), Context, "type of the V cache")
        .default("f16").sometimes(40, DRAWN_CACHE_TYPES).sets("type_v", Constant("GGML_TYPE_"));
    UnifiedCache = flag("kv-unified", &["-kvu", "--kv-unified"], toggle(&["-no-kvu", "--no-kv-unified"]), Context,
        "one cache for all sequences").default("off").sometimes(30, &["on"]).sets("kv_unified", TrueIfOn);
    FullWindow = flag("swa-full", &["--swa-full"], toggle(&[]), Context, "full-size sliding-window cache")
        .default("off").sometimes(30, &["on"]).sets("swa_full", TrueIfOn);
    Snapshots = flag("rs-snapshots", &["--rs-snapshots"], count(0, 64), Context,
        "`n_rs_seq`: tokens that a recurrent state can go back, as a server sets it for drafts; drawn only for `slots`")
        .default("0").sometimes(50, &["1", "2", "3", "8"]).sets("n_rs_seq", Integer);
    NoRepack = flag("no-repack", &["--no-repack", "-nr"], toggle(&["--repack"]), Model,
        "keep weights in the file's layout").default("off").sometimes(15, &["on"]).sets("use_extra_bufts", FalseIfOn);
    NoMmap = flag("no-mmap", &["--no-mmap"], toggle(&["--mmap"]), Model,
        "read the model instead of mapping it; `--load-mode` sets it too").default("off").sometimes(3, &["on"]);

    Devices = flag("device", &["-dev", "--device"], list(false), Model, "devices to use, or `none`").drawn(Placement);
    GpuLayers = flag("gpu-layers", &["-ngl", "--gpu-layers", "--n-gpu-layers"], count(0, 1_000_000), Model,
        "layers on devices; `all` and `auto` are understood").drawn(Placement).sets("n_gpu_layers", Integer);
    SplitMode = flag("split-mode", &["-sm", "--split-mode"], Choice(&["layer", "none", "row", "tensor"]), Model,
        "how a model is split across devices").default("layer").drawn(Placement)
        .sets("split_mode", Constant("LLAMA_SPLIT_MODE_"));
    TensorSplit = flag("tensor-split", &["-ts", "--tensor-split"], list(false), Model, "each device's share")
        .drawn(Placement);
    MainGpu = flag("main-gpu", &["-mg", "--main-gpu"], count(0, 255), Model, "the device for `-sm none`")
        .default("0").drawn(Placement).sets("main_gpu", Integer);
    OverrideTensor = flag("override-tensor", &["-ot", "--override-tensor"], list(true), Model,
        "`PATTERN=BUFFER`: where matching tensors go").drawn(Placement);
    CpuExperts = flag("cpu-moe", &["-cmoe", "--cpu-moe"], toggle(&[]), Model, "keep all experts on the CPU")
        .default("off").drawn(Placement);
    CpuExpertLayers = flag("n-cpu-moe", &["-ncmoe", "--n-cpu-moe"], count(0, 1024), Model,
        "keep the first layers' experts on the CPU").default("0").drawn(Placement);
    NoCacheOffload = flag("no-kv-offload", &["-nkvo", "--no-kv-offload"], toggle(&["-kvo", "--kv-offload"]), Context,
        "keep the cache on the CPU").default("off").drawn(Placement).sets("offload_kqv", FalseIfOn);
    NoOpOffload = flag("no-op-offload", &["--no-op-offload"], toggle(&["--op-offload"]), Context,
        "never send work on CPU weights to a device").default("off").drawn(Placement).sets("op_offload", FalseIfOn);
    NoHost = flag("no-host", &["--no-host"], toggle(&[]), Model, "don't use a device's pinned host buffers")
        .default("off").drawn(Placement).sets("no_host", TrueIfOn);

    ParseSpecial = flag("parse-special", &["--parse-special"], toggle(&[]), Run,
        "read special tokens in the text, as a server does; on for a chat request").default("off");
    OverrideKv = flag("override-kv", &["--override-kv"], list(true), Model, "`KEY=TYPE:VALUE`: replace model metadata");
    RopeScaling = flag("rope-scaling", &["--rope-scaling"], Choice(&["none", "linear", "yarn"]), Context,
        "RoPE scaling method").sets("rope_scaling_type", Constant("LLAMA_ROPE_SCALING_TYPE_"));
    RopeScale = flag("rope-scale", &["--rope-scale"], Number, Context, "RoPE context scale")
        .sets("rope_freq_scale", Reciprocal);
    RopeFreqBase = flag("rope-freq-base", &["--rope-freq-base"], Number, Context, "RoPE base frequency")
        .sets("rope_freq_base", Float);
    RopeFreqScale = flag("rope-freq-scale", &["--rope-freq-scale"], Number, Context, "RoPE frequency scale")
        .sets("rope_freq_scale", Float);
    YarnOrigCtx = flag("yarn-orig-ctx", &["--yarn-orig-ctx"], count(0, u32::MAX), Context, "YaRN original context")
        .sets("yarn_orig_ctx", Integer);
    YarnExtFactor = flag("yarn-ext-factor", &["--yarn-ext-factor"], Number, Context, "YaRN extrapolation mix")
        .sets("yarn_ext_factor", Float);
    YarnAttnFactor = flag("yarn-attn-factor", &["--yarn-attn-factor"], Number, Context, "YaRN attention scale")
        .sets("yarn_attn_factor", Float);
    YarnBetaSlow = flag("yarn-beta-slow", &["--yarn-beta-slow"], Number, Context, "YaRN high correction")
        .sets("yarn_beta_slow", Float);
    YarnBetaFast = flag("yarn-beta-fast", &["--yarn-beta-fast"], Number, Context, "YaRN low correction")
        .sets("yarn_beta_fast", Float);

    NoGraphReuse = switch("LLAMA_GRAPH_REUSE_DISABLE", "CPU", "build the graph anew for each ubatch").sometimes(3, &["1"]);
    NoAttentionRotation = switch("LLAMA_ATTN_ROT_DISABLE", "CPU", "don't rotate a quantized cache")
        .drawn(Switched("1"));
    NoCacheRows = switched("LLAMA_KV_ROWS_DISABLE", "1", "CPU", "attend over the whole unified cache");
    NoTiledProducts = switched("GGML_CPU_TILED_MM", "0", "CPU", "don't multiply K-quants and IQ types in tiles");
    ForcedTiledProducts = switched("GGML_CPU_TILED_MM_FORCE", "1", "CPU", "use those tiles for few tokens too");
    NoCpuFusion = switch("GGML_CPU_DISABLE_FUSION", "CPU", "don't fuse CPU operations").sometimes(2, &["1"]);
    NoCudaGraphs = switch("GGML_CUDA_DISABLE_GRAPHS", "CUDA", "don't capture CUDA graphs").sometimes(2, &["1"]);
    NoCudaFusion = switch("GGML_CUDA_DISABLE_FUSION", "CUDA", "don't fuse CUDA kernels").sometimes(1, &["1"]);
    NoCudaPinning = switch("GGML_CUDA_NO_PINNED", "CUDA", "don't pin host memory")
        .drawn(Switched("1"));
    CudaGraphOptimizer = switch("GGML_CUDA_GRAPH_OPT", "CUDA", "run branches of the graph on several streams")
        .drawn(Switched("1"));
    WholeCudaGraphs = switched("GGML_CUDA_GRAPH_CHUNK_SIZE", "0", "CUDA", "capture each graph in one piece");
    NoCudaOverlap = switched("GGML_CUDA_PDL", "0", "CUDA", "don't overlap dependent kernel launches");
    CublasType = switched("GGML_CUDA_CUBLAS_COMPUTE_TYPE", "f32", "CUDA", "the type in which cuBLAS computes");
    CudaAllReduce = switched("GGML_CUDA_ALLREDUCE", "none", "CUDA", "how devices add their parts up");
    CudaDevices = switch("GGML_CUDA_DEVICES", "CUDA", "number of devices to present, virtual ones too").drawn(Placement);
    NoVulkanFusion = switch("GGML_VK_DISABLE_FUSION", "Vulkan", "don't fuse Vulkan shaders").sometimes(1, &["1"]);
    NoVulkanAsync = switch("GGML_VK_DISABLE_ASYNC", "Vulkan", "wait for each Vulkan submission")
        .drawn(Switched("1"));
    NoVulkanReordering = switch("GGML_VK_DISABLE_GRAPH_OPTIMIZE", "Vulkan", "don't reorder the Vulkan graph")
        .drawn(Switched("1"));
    NoVulkanCoopmat = switch("GGML_VK_DISABLE_COOPMAT", "Vulkan", "don't use cooperative matrices")
        .drawn(Switched("1"));
    NoVulkanF16 = switch("GGML_VK_DISABLE_F16", "Vulkan", "don't compute in F16")
        .drawn(Switched("1"));
    NoVulkanCoopmat2 = switched("GGML_VK_DISABLE_COOPMAT2", "1", "Vulkan", "don't use NVIDIA's cooperative matrices");
    NoVulkanIntegerDot = switched("GGML_VK_DISABLE_INTEGER_DOT_PRODUCT", "1", "Vulkan", "don't use integer dot products");
    NoVulkanBf16 = switched("GGML_VK_DISABLE_BFLOAT16", "1", "Vulkan", "don't use native BF16");
    NoVulkanDot2 = switched("GGML_VK_DISABLE_DOT2", "1", "Vulkan", "don't use paired dot products");
    NoVulkanMultiAdd = switched("GGML_VK_DISABLE_MULTI_ADD", "1", "Vulkan", "don't fuse chains of additions");
    NoVulkanMmvq = switched("GGML_VK_DISABLE_MMVQ", "1", "Vulkan", "don't quantize a lone token's activations");
    ForcedVulkanMmvq = switched("GGML_VK_FORCE_MMVQ", "1", "Vulkan", "quantize them wherever that is possible");
    NoVulkanNarrowProducts = switched("GGML_VK_DISABLE_NARROW_MUL_MAT", "1", "Vulkan", "no path for narrow products");
    NoVulkanStreamK = switched("GGML_VK_DISABLE_STREAM_K", "1", "Vulkan", "don't use stream-k products");
    NoVulkanAttentionFlip = switched("GGML_VK_DISABLE_FA_FLIP", "1", "Vulkan", "use the older attention shader");
    NoVulkanSparseAttention = switched("GGML_VK_FA_SPARSE_DISABLE", "1", "Vulkan", "don't gather the unmasked cells");
    NoVulkanChunkedDeltaNet = switched("GGML_VK_DISABLE_GDN_CHUNKED", "1", "Vulkan", "run delta nets token by token");
    VulkanSubmissionSize = switched("GGML_VK_MAX_NODES_PER_SUBMIT", "1", "Vulkan", "most nodes in one submission");
    NoVulkanDescriptorReuse = switched("GGML_VK_DISABLE_DESCRIPTOR_REUSE", "1", "Vulkan", "write descriptors anew");
    NoVulkanMappedMemory = switched("GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM", "1", "Vulkan", "don't map video memory");
    VulkanDevices = switch("GGML_VK_VISIBLE_DEVICES", "Vulkan", "Vulkan devices to present");
    NoMetalFusion = switch("GGML_METAL_FUSION_DISABLE", "Metal", "don't fuse Metal kernels").sometimes(1, &["1"]);
    NoMetalConcurrency = switch("GGML_METAL_CONCURRENCY_DISABLE", "Metal", "run Metal kernels in turn")
        .drawn(Switched("1"));
    NoMetalReordering = switched("GGML_METAL_GRAPH_OPTIMIZE_DISABLE", "1", "Metal", "don't reorder the Metal graph");
    NoMetalTensors = switched("GGML_METAL_TENSOR_DISABLE", "1", "Metal", "don't use the Metal tensor API");
    NoMetalBf16 = switched("GGML_METAL_BF16_DISABLE", "1", "Metal", "don't use BF16 on the device");
    NoMetalSharedBuffers = switched("GGML_METAL_SHARED_BUFFERS_DISABLE", "1", "Metal", "use private buffers");
    NoMetalResidency = switched("GGML_METAL_NO_RESIDENCY", "1", "Metal", "don't use residency sets");
    NoSyclReordering = switched("GGML_SYCL_ENABLE_OPT", "0", "SYCL", "don't reorder weights for Intel kernels");
    NoSyclDnn = switched("GGML_SYCL_ENABLE_DNN", "0", "SYCL", "use oneMKL instead of oneDNN");
    NoSyclFusion = switched("GGML_SYCL_ENABLE_FUSION", "0", "SYCL", "don't fuse SYCL kernels");
    NoSyclFlashAttention = switched("GGML_SYCL_ENABLE_FLASH_ATTN", "0", "SYCL", "leave flash attention to the CPU");
    NoSyclSimd = switched("GGML_SYCL_ENABLE_ESIMD", "0", "SYCL", "don't use explicit SIMD kernels");
    NoSyclPool = switched("GGML_SYCL_ENABLE_VMM", "0", "SYCL", "don't use the virtual memory pool");
    SyclDequantizing = switched("GGML_SYCL_PRIORITIZE_DMMV", "1", "SYCL", "prefer dequantizing kernels");
    NoSyclAsyncMemory = switched("GGML_SYCL_USE_ASYNC_MEM_OP", "0", "SYCL", "allocate and free synchronously");

    BatchCalls = flag("batch-calls", &["--batch-calls"], Choice(&["decode", "process"]), Context,
        "hand tokens over through `llama_decode`, or through `llama_process` and its batch calls").default("decode")
        .drawn(Draw::Compared("process"));
    CpuVariant = switch("PPLFUZZ_CPU_VARIANT", "CPU", "the variant of the CPU backend to load, such as `haswell`");
}

const fn is_switched(index: usize) -> bool {
    matches!(TABLE[index].draw, Draw::Switched(_))
}

const fn count_switched(from: usize) -> usize {
    if from == TABLE.len() { 0 } else { is_switched(from) as usize + count_switched(from + 1) }
}

/// The knobs that are drawn as `Switched`.
pub static SWITCHED: [Knob; count_switched(0)] = {
    let (mut knobs, mut index) = ([Knob::Chunk; count_switched(0)], 0);
    while index < TABLE.len() {
        if is_switched(index) {
            knobs[knobs.len() - count_switched(index)] = Knob::ALL[index];
        }
        index += 1;
    }
    knobs
};

impl Knob {
    pub fn spec(self) -> &'static Spec {
        &TABLE[self as usize]
    }
}
