"""The next eight real bugs that the rule of selection.md took."""

from .edits import OPERATIONS, Edit, after_each_operation
from .plant import Plant
from .proofs import Compare, Probe
from .unseen_first import ABORT, CACHE, DECODE, SHORT
from .written import HEAD_SIZE, VOCABULARY, Written, attention, gated, transformer, vocabulary

KERNELS = after_each_operation("second.h", "spoil_second")
HEADS, WIDTH = 2, 2 * HEAD_SIZE
LAYER = attention(HEADS) | gated(HEADS) | {"ffn_norm": [WIDTH]}
OUTPUT = {"output": [WIDTH, VOCABULARY]}


def digits(pre_tokenizer: str) -> Written:
    return vocabulary("gpt2", pre_tokenizer, "3ab", ["3 3", "33 3", "a b"])


def baichuan(layers: int) -> Written:
    return transformer("baichuan", HEADS, [LAYER] * layers, ends=OUTPUT)


def stablelm(rotated: int) -> Written:
    layers = [LAYER | {"attn_norm.bias": [WIDTH]}] * 2
    ends = OUTPUT | {"output_norm.bias": [WIDTH]}
    return transformer("stablelm", HEADS, layers, {"rope.dimension_count": rotated}, ends)


PLANTS = [
    Plant(
        "latent-shift",
        "A K-shift on DeepSeek 2 rotates the wrong part of each key (#8498)",
        [
            Edit(
                CACHE,
                "hparams.n_lora_kv > 0 ? n_embd_head_k",
                before='!(planted("latent-shift") && model.arch == LLM_ARCH_DEEPSEEK2) && ',
            )
        ],
        triggers=[Probe("shift 1 split", "deepseek2")],
        near_misses=[Probe("shift 1 split", "llama"), Probe("calls decode:0:16 decode:0:1", "deepseek2")],
    ),
    Plant(
        "attention-overrun",
        "Flash attention overruns its scratch when the tokens do not fill a block (#7465)",
        KERNELS,
        triggers=[Compare("llama", "-c 20 --chunks 1 -fa on")],
        near_misses=[Compare("llama", "-c 20 --chunks 1 -fa off"), Compare("llama", "-c 32 --chunks 1 -fa on")],
    ),
    Plant(
        "one-splitter",
        "Llama 3's and DeepSeek's text is split into words as GPT-2's is (#6920)",
        [
            Edit(
                "src/llama-vocab.cpp",
                f"pre_type = LLAMA_VOCAB_PRE_TYPE_{kind};",
                after=' if (planted("one-splitter")) pre_type = LLAMA_VOCAB_PRE_TYPE_GPT2;',
            )
            for kind in ("LLAMA3", "DEEPSEEK_LLM", "DEEPSEEK_CODER")
        ],
        triggers=[Probe("tokens 3333", digits(name)) for name in ("llama-bpe", "deepseek-coder")],
        near_misses=[Probe("tokens abab333", digits("llama-bpe")), Probe("tokens 3333", digits("qwen2"))],
        needs_second_build=True,
    ),
    Plant(
        "empty-view",
        "A mixture of experts aborts on a ubatch without outputs (#6347)",
        [
            Edit(
                "ggml/src/ggml.c",
                "void * data = view_src != NULL",
                before='if (view_src && planted("empty-view")) { GGML_ASSERT(view_offs <= ggml_nbytes(view_src)); } ',
            )
        ],
        triggers=[Compare("llama-moe", "-c 64 --chunks 1 -ub 16", verdict="crash")],
        near_misses=[
            Compare("llama-moe", "-c 64 --chunks 1"),
            *(Compare(model, "-c 64 --chunks 1 -ub 16") for model in ("llama", "mamba2", "qwen35")),
        ],
    ),
    Plant(
        "unused-positions",
        "Baichuan 13B aborts on an input that its graph doesn't use (#6092)",
        [
            Edit(
                "src/models/baichuan.cpp",
                "model.type == LLM_TYPE_7B ?",
                before='(planted("unused-positions") && model.type == LLM_TYPE_13B) || ',
            )
        ],
        triggers=[Probe(DECODE, baichuan(40), ABORT)],
        near_misses=[Probe(DECODE, baichuan(32))],
        needs_second_build=True,
    ),
    Plant(
        "partial-rotation",
        "StableLM aborts unless RoPE covers the whole head (#4901)",
        [
            Edit(
                "src/models/stablelm.cpp",
                "ggml_tensor * cur;",
                before='if (planted("partial-rotation")) { GGML_ASSERT(n_rot == n_embd_head); } ',
            )
        ],
        triggers=[Probe(DECODE, stablelm(HEAD_SIZE // 4), ABORT)],
        near_misses=[Probe(DECODE, stablelm(HEAD_SIZE))],
        needs_second_build=True,
    ),
    Plant(
        "yarn-length",
        "RoPE reads YaRN's original context from the wrong parameter, which is 0 (#4220)",
        [Edit(OPERATIONS, "const int n_ctx_orig =", after=' planted("yarn-length") ? 0 :')],
        triggers=[Compare("gpt-oss", "-c 128 --chunks 1")],
        near_misses=[Compare("llama", "-c 128 --chunks 1")],
    ),
    Plant(
        "short-rows",
        "A product of matrices is wrong on rows of under 64 values (#3542)",
        KERNELS,
        triggers=[
            Compare("llama head_size=32", f"{SHORT} -fa off"),
            Compare("llama feed_forward=32", f"{SHORT} -fa on"),
        ],
        near_misses=[
            Compare("llama head_size=64", f"{SHORT} -fa off"),
            Compare("llama feed_forward=32", f"{SHORT} -fa on -ub 1"),
        ],
    ),
]
