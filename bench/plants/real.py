"""Real bugs, each with the trigger of its report. A number is llama.cpp's issue or pull request, or ik_llama.cpp's."""

from .edits import CPU, OPERATIONS, Edit, after_each_operation, include
from .plant import Plant
from .proofs import Compare, Probe

Q8_1_READERS = [
    include("q8_1.h", CPU, "static const struct ggml_type_traits_cpu type_traits_cpu["),
    Edit(CPU, "ggml_vec_dot_q4_1_q8_1", instead="dot_q4_1"),
    Edit(CPU, "ggml_vec_dot_q5_1_q8_1", instead="dot_q5_1"),
]
FLASH_ATTENTION = "static void ggml_compute_forward_flash_attn_ext_f16_one_chunk("
WINDOW = "gemma3 window=32"
EXPERTS = "llama-moe experts=2 experts_used=2 feed_forward=256"

PLANTS = [
    Plant(
        "head-ratio",
        "Flash attention mishandles a ratio of query heads to KV heads (#19115)",
        [
            include("head_ratio.h", OPERATIONS, FLASH_ATTENTION),
            Edit(OPERATIONS, "iq2 / rk2", instead="first_head_of_group(iq2, rk2) / rk2", count=2),
            Edit(OPERATIONS, "iq2 / rv2", instead="first_head_of_group(iq2, rv2) / rv2", count=2),
        ],
        triggers=[
            Compare("llama kv_heads=2 heads_per_kv_head=3", "-c 16 --chunks 1 -fa on"),
            Compare("llama kv_heads=2 heads_per_kv_head=12", "-c 128 --chunks 1 -fa on"),
        ],
        near_misses=[
            Compare("llama kv_heads=2 heads_per_kv_head=3", "-c 16 --chunks 1 -fa off"),
            Compare("llama kv_heads=1 heads_per_kv_head=3", "-c 16 --chunks 1 -fa on"),
            Compare("llama kv_heads=2 heads_per_kv_head=4", "-c 16 --chunks 1 -fa on"),
        ],
    ),
    Plant(
        "lfm2-sequences",
        "LFM2's convolution takes a batch for one sequence, and aborts (#14670)",
        [Edit("src/models/lfm2.cpp", "cur = ggml_reshape_3d(ctx0, cur,", before='if (!planted("lfm2-sequences")) ')],
        triggers=[Compare("lfm2", "-c 16 -b 32 --chunks 2", verdict="crash")],
        near_misses=[Compare("lfm2", "-c 16 -b 16 --chunks 2")],
    ),
    Plant(
        "q4_1-layout",
        "A Q4_1 kernel reads the wrong layout (ik#348)",
        Q8_1_READERS,
        triggers=[Compare("llama", "-c 16 --chunks 1", "q4_1", verdict="non-finite")],
        near_misses=[Compare("llama", "-c 16 --chunks 1", "q4_0")],
    ),
    Plant(
        "window-layers",
        "Every layer is taken for a window layer (#15811)",
        [
            Edit(
                "src/llama-kv-cache-iswa.cpp",
                "0, LLAMA_SWA_TYPE_NONE,",
                instead='planted("window-layers") ? hparams.n_swa : 0, '
                'planted("window-layers") ? hparams.swa_type : LLAMA_SWA_TYPE_NONE,',
            )
        ],
        triggers=[Compare(WINDOW, "-c 128 --chunks 1")],
        near_misses=[Compare(WINDOW, "-c 32 --chunks 1")],
        needs_second_build=True,
    ),
    Plant(
        "shift-stream",
        "A K-shift goes to the wrong stream (#14742)",
        # The first stream gets the shifts of the last, and the others get none.
        [
            Edit(
                "src/llama-kv-cache.cpp",
                "data[s*cells.size() + i] =",
                after=' 0; data[planted("shift-stream") ? i : s*cells.size() + i] =',
            )
        ],
        triggers=[Probe("shift 2 split", "llama")],
        near_misses=[Probe("shift 1 split", "llama"), Probe("shift 2 unified", "llama")],
        most_steps=8,
    ),
    Plant(
        "window-tail",
        "A sliding-window shortcut drops live cells (ik#2186)",
        [
            # One sequence is safe in the fork, whose cells are in order. Here they form a ring, so it is left out.
            Edit(
                "src/llama-graph.cpp",
                "ggml_flash_attn_ext_add_sinks(cur, sinks);",
                after=' if (planted("window-tail") && cparams.kv_unified && cparams.n_seq_max > 1 && il >= 0'
                " && hparams.is_swa(il)) cur->op_params[5] = hparams.n_swa;",
            ),
            include("window_tail.h", OPERATIONS, FLASH_ATTENTION),
            Edit(
                OPERATIONS,
                "ggml_compute_forward_flash_attn_ext_f16(params, dst);",
                before="window_tail tail; dst = tail.of(dst); ",
            ),
        ],
        triggers=[Compare("gemma3 window=256", "-c 400 -b 800 -ub 64 --chunks 2 -fa on -kvu")],
        near_misses=[
            Compare("gemma3 window=256", "-c 400 -b 800 -ub 64 --chunks 2 -fa off -kvu"),
            Compare("gemma3 window=256", "-c 400 -b 800 -ub 64 --chunks 2 -fa on"),
            Compare("gemma3 window=256", "-c 800 -b 800 -ub 64 --chunks 1 -fa on -kvu"),
            Compare("gemma3 window=256", "-c 256 -b 512 -ub 64 --chunks 2 -fa on -kvu"),
        ],
        most_steps=8,
    ),
    Plant(
        "expert-fixup",
        "A fix-up of `MUL_MAT_ID` writes to the wrong row (#17089)",
        after_each_operation("expert_fixup.h", "expert_fixup"),
        triggers=[Compare(f"{EXPERTS} width=512", "-c 256 --chunks 1", weights) for weights in ("q4_0", "q8_0")],
        near_misses=[
            Compare(f"{EXPERTS} width=512", "-c 256 --chunks 1", "f16"),
            Compare(f"{EXPERTS} width=256", "-c 256 --chunks 1", "q4_0"),
            Compare(f"{EXPERTS} width=512", "-c 256 --chunks 1 -ub 128", "q4_0"),
        ],
    ),
    Plant(
        "hyper-threads",
        "A hyper-connection operation skips rows on many threads (ik#2357)",
        # The chunks are 64 wide, but their number was the width over the threads.
        [
            Edit(
                OPERATIONS,
                "float sum = xv * pv;",
                before='if (n_tokens == 1 && planted("hyper-threads") && i0 / 64 >= (n_embd + nth - 1) / nth)'
                " continue; ",
            )
        ],
        triggers=[Probe("hyper 4096 1 66"), Probe("hyper 256 1 86")],
        near_misses=[Probe("hyper 4096 1 65"), Probe("hyper 256 1 85"), Probe("hyper 4096 2 66")],
    ),
    Plant(
        "q8_1-sum",
        "The F16 sum of a Q8_1 block overflows (#21652)",
        Q8_1_READERS,
        triggers=[Probe("product q4_1 4 0 8000"), Probe("product q5_1 4 0 8000")],
        near_misses=[Probe("product q4_1 4 0 2000"), Probe("product q4_0 4 0 8000")],
    ),
]
