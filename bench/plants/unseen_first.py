"""The first twelve real bugs that the rule of selection.md took, with no regard to what a search can find."""

from .edits import Edit, after_each_operation
from .plant import Plant
from .proofs import Compare, Probe
from .written import FEED_FORWARD, HEAD_SIZE, Shapes, Written, attention, gated, transformer, vocabulary

CACHE = "src/llama-kv-cache.cpp"
CONTEXT = "src/llama-context.cpp"
REPACK = "ggml/src/ggml-cpu/repack.cpp"
SHORT = "-c 16 --chunks 1"
DECODE = "calls decode:0:4"
SEGFAULT, ABORT = "SIGSEGV", "SIGABRT"

NEWLINES = vocabulary("gemma4", "gemma4", "ab\n", ["a b", "\n \n"])
# Its narrowest matrices have 256 rows, as in the report's model.
WIDE = "llama width=256 feed_forward=256 kv_heads=2 heads_per_kv_head=1 head_size=128 vocabulary=512"
MANY_EXPERTS = "llama-moe experts=128 experts_used=8 feed_forward=256"
WIDE_EXPERTS = "llama-moe width=256 feed_forward=256"


def llama4(step: int) -> Written:
    """Every `step`th layer has experts."""
    heads, experts = 2, 2
    shared = attention(heads) | {"ffn_norm": [heads * HEAD_SIZE]}
    mixture = gated(heads, "_exps", experts) | gated(heads, "_shexp") | {"ffn_gate_inp": [heads * HEAD_SIZE, experts]}
    layers = [shared | (gated(heads) if number % step else mixture) for number in range(1, 5)]
    return transformer(
        "llama4",
        heads,
        layers,
        {
            "interleave_moe_layer_step": step,
            "expert_count": experts,
            "expert_used_count": 1,
            "expert_feed_forward_length": FEED_FORWARD,
        },
    )


def chatglm(layers: int, is_fused: bool) -> Written:
    heads, width = 2, 2 * HEAD_SIZE
    rest = {"ffn_norm": [width], "ffn_up": [width, 2 * FEED_FORWARD], "ffn_down": [FEED_FORWARD, width]}
    return transformer("chatglm", heads, [attention(heads, is_fused) | rest] * layers)


def command_r(layers: int, heads: int) -> Written:
    """From 64 layers on, each head has its own norm."""
    norms: Shapes = {f"attn_{part}_norm": [HEAD_SIZE, heads] for part in "qk"} if layers >= 64 else {}
    return transformer("command-r", heads, [attention(heads) | gated(heads) | norms] * layers)


PLANTS = [
    Plant(
        "newline-merge",
        "Gemma 4's tokenizer aborts on a run of newlines that is no token (#21369)",
        [
            Edit(
                "src/llama-vocab.cpp",
                "auto it = pimpl->bpe_ranks.find(",
                before='if (planted("newline-merge")) '
                "{ GGML_ASSERT((token_left + token_right).find('\\n') == std::string::npos); } ",
            )
        ],
        triggers=[Probe("tokens 'ab\n\n\nab'", NEWLINES, ABORT)],
        near_misses=[
            Probe("tokens 'ab\n\nab'", NEWLINES),
            Probe("tokens 'ab\n\n\nab'", vocabulary("gpt2", "gpt-2", "abĊ", ["a b", "Ċ Ċ"])),
        ],
    ),
    Plant(
        "mamba2-width",
        "Mamba-2 aborts unless groups times width divide its inner size (#20270)",
        [
            Edit(
                "src/models/mamba-base.cpp",
                "GGML_ASSERT(d_inner % n_group == 0);",
                after=' if (planted("mamba2-width")) { GGML_ASSERT(d_inner / n_group % n_embd == 0); }',
            )
        ],
        triggers=[Compare(model, SHORT, verdict="crash") for model in ("mamba2 ssm_groups=8", "nemotron_h width=96")],
        near_misses=[Compare(model, SHORT) for model in ("mamba2 ssm_groups=2", "nemotron_h width=64")],
        needs_second_build=True,
    ),
    Plant(
        "idle-thread",
        "A Q4_0 product faults in a thread that gets no rows (#15150)",
        after_each_operation("idle_thread.h", "fault_if_idle"),
        triggers=[Compare(WIDE, f"{SHORT} -tb 65", "q4_0", verdict="crash")],
        near_misses=[Compare(WIDE, f"{SHORT} -tb 64", "q4_0"), Compare(WIDE, f"{SHORT} -tb 65", "q8_0")],
    ),
    Plant(
        "stale-graph",
        "A graph that was emptied for a cache update is used again (#14760)",
        # A later guard, the pointer to the active graph, would hide the stale parameters.
        [
            Edit("src/llama-graph.cpp", "    params = {};", before='    if (!planted("stale-graph"))'),
            *(
                Edit(CONTEXT, f"gf_res_prev_active = nullptr;\n\n{following}", before='if (!planted("stale-graph")) ')
                for following in ("        if (!mctx->apply", "    // store")
            ),
        ],
        triggers=[Probe("calls decode:0:8 decode:0:1 move:0:5 decode:0:1", "llama")],
        near_misses=[
            Probe("calls decode:0:8 decode:0:1 move:0:5 decode:0:2", "llama"),
            Probe("calls decode:0:8 decode:0:1 decode:0:1", "llama"),
        ],
    ),
    Plant(
        "recurrent-splits",
        "A recurrent model faults on a batch of several ubatches (#14575)",
        # The loop that splits the batch gave up before it had kept any ubatch.
        [
            Edit(
                "src/llama-memory-recurrent.cpp",
                "if (!prepare(ubatches)) {",
                before='if (planted("recurrent-splits") && ubatches.size() > 1) '
                "ubatches = std::vector<llama_ubatch>(); ",
            )
        ],
        triggers=[Compare(model, f"{SHORT} -ub 8", verdict="crash") for model in ("mamba2", "rwkv7")],
        near_misses=[Compare("mamba2", f"{SHORT} -b 8 -ub 8"), Compare("granitehybrid", f"{SHORT} -ub 8")],
    ),
    Plant(
        "empty-restore",
        "Restoring the state of an empty sequence faults (#14434)",
        # The cache had one stream then. The fault was a look at the first of no positions.
        [
            Edit(CACHE, "uint32_t n_stream_cur;", before="uint32_t empty_streams = 0; "),
            Edit(
                CACHE,
                "// a mirrored cache must be empty",
                before='if (planted("empty-restore") && seq_id >= 0 && ++empty_streams == n_stream) '
                "*(volatile int *) nullptr = 0; ",
            ),
        ],
        triggers=[Probe("calls restore:0 decode:0:4", "llama", SEGFAULT)],
        near_misses=[
            Probe("calls decode:0:4 restore:0 decode:0:4", "llama"),
            Probe("calls decode:1:4 restore:1 decode:1:4", "gemma3"),
            Probe("calls restore:0 decode:0:4", "mamba2"),
        ],
    ),
    Plant(
        "expert-scratch",
        "Repacked experts get too little scratch memory, and abort (#14292)",
        # It had a counter for each token, and not for each expert. Any hungrier operation in the graph hides that.
        [
            Edit(
                REPACK,
                "*ne02*(ne12 + 1);",
                after=' if (planted("expert-scratch")) size += sizeof(int64_t) * (ne12 - ne02);',
            )
        ],
        triggers=[Compare(MANY_EXPERTS, f"{SHORT} -ub 1 -fa off", "q4_0", verdict="crash")],
        near_misses=[
            Compare(MANY_EXPERTS, "-c 128 --chunks 1 -fa off", "q4_0"),
            Compare(MANY_EXPERTS, f"{SHORT} -ub 1 -fa off", "q8_0"),
        ],
    ),
    Plant(
        "remove-any",
        "A removal from every sequence at once aborts (#13985)",
        # The negative number is looked up in a cell's set of sequences, which throws.
        [Edit(CACHE, "cells.rm(i);", before='if (planted("remove-any")) cells.seq_has(i, seq_id); ')],
        triggers=[Probe("calls decode:0:8 remove:-1:4 decode:0:1", "llama", ABORT)],
        near_misses=[
            Probe("calls decode:0:8 remove:0:4 decode:0:1", "llama"),
            Probe("calls decode:0:8 remove:-1:8 decode:0:1", "llama"),
        ],
    ),
    Plant(
        "llama4-dense",
        "Llama 4 faults on a layer without experts (#13663)",
        [Edit("src/models/llama4.cpp", "ffn_gate_inp == nullptr", after=' && !(iswa && planted("llama4-dense"))')],
        triggers=[Probe(DECODE, llama4(2), SEGFAULT)],
        near_misses=[Probe(DECODE, llama4(1))],
        needs_second_build=True,
    ),
    Plant(
        "expert-inputs",
        "Repacked Q4_K experts read Q8_0 inputs as Q8_K (#12544)",
        [
            Edit(REPACK, f"PARAM_TYPE{following}", before='planted("expert-inputs") ? GGML_TYPE_Q8_0 : ')
            for following in (")->from_float;\n\n        // we", ", ne10);\n        const size_t nbw2 = ")
        ],
        triggers=[Compare(WIDE_EXPERTS, SHORT, "q4_k")],
        near_misses=[
            Compare(WIDE_EXPERTS, SHORT, "q4_0"),
            Compare(WIDE_EXPERTS, f"{SHORT} --no-repack", "q4_k"),
            Compare("llama width=256 feed_forward=256", SHORT, "q4_k"),
        ],
    ),
    Plant(
        "glm4-fused",
        "A ChatGLM of GLM-4's size faults if Q, K and V share a matrix (#11670)",
        # The graph went by the model's size, and the loader by what the file holds.
        [
            Edit(
                "src/models/chatglm.cpp",
                "auto [Qcur, Kcur, Vcur] =",
                before='if (planted("glm4-fused") && model.type != LLM_TYPE_6B && model.type != LLM_TYPE_UNKNOWN) '
                "build_lora_mm(model.layers[il].wq, cur); ",
            )
        ],
        triggers=[Probe(DECODE, chatglm(40, is_fused=True), SEGFAULT)],
        near_misses=[Probe(DECODE, chatglm(40, is_fused=False)), Probe(DECODE, chatglm(28, is_fused=True))],
        needs_second_build=True,
    ),
    Plant(
        "head-norms",
        "Loading aborts on a norm for each head, unless the heads divide 512 (#10476)",
        # The loader tried a weight on 512 rows. Today's other weights of several rows never met that, and are spared.
        [
            Edit(
                "src/llama-model-loader.cpp",
                "op_tensor = ggml_mul(ctx, a, w);",
                before='if (planted("head-norms")'
                ' && (strstr(w->name, "attn_q_norm") || strstr(w->name, "attn_k_norm")))'
                " a = ggml_new_tensor_2d(ctx, a->type, a->ne[0], 512); ",
            )
        ],
        triggers=[Probe(DECODE, command_r(64, heads=3), ABORT)],
        near_misses=[Probe(DECODE, command_r(64, heads=4)), Probe(DECODE, command_r(40, heads=3))],
        needs_second_build=True,
    ),
]
