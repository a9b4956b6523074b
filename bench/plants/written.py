"""Tiny models of an exact shape, so that a proof doesn't depend on what pplfuzz can generate."""

import math
import random
import struct
from dataclasses import dataclass, field

Value = int | float | str | list[str]
Shapes = dict[str, list[int]]

ALIGNMENT = 32
U32, F32, STRING, ARRAY = 4, 6, 8, 9
VOCABULARY, FEED_FORWARD, HEAD_SIZE = 128, 16, 8


@dataclass(frozen=True)
class Written:
    """A GGUF file of F32 weights."""

    architecture: str
    keys: dict[str, Value] = field(repr=False)
    tensors: Shapes = field(default_factory=dict, repr=False)
    # What tells it from its near misses in a message.
    note: str = ""

    def content(self) -> bytes:
        keys = {"general.architecture": self.architecture} | self.keys
        header = b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(keys))
        header += b"".join(string(key) + typed(value) for key, value in keys.items())
        weights, draw = bytearray(), random.Random(0).uniform
        for name, shape in self.tensors.items():
            header += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(weights))
            weights += aligned(b"".join(struct.pack("<f", draw(-0.5, 0.5)) for _ in range(math.prod(shape))))
        return aligned(header) + weights


def aligned(content: bytes) -> bytes:
    return content + bytes(-len(content) % ALIGNMENT)


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def typed(value: Value) -> bytes:
    match value:
        case int():
            return struct.pack("<II", U32, value)
        case float():
            return struct.pack("<If", F32, value)
        case str():
            return struct.pack("<I", STRING) + string(value)
        case _:
            return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(string, value))


def vocabulary(model: str, pre_tokenizer: str, letters: str, merges: list[str]) -> Written:
    tokens = [*letters, *dict.fromkeys(merge.replace(" ", "") for merge in merges)]
    keys: dict[str, Value] = {"model": model, "pre": pre_tokenizer, "tokens": tokens, "merges": merges}
    return Written("llama", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, note=pre_tokenizer)


def attention(heads: int, is_fused: bool = False) -> Shapes:
    width = heads * HEAD_SIZE
    inputs = {"attn_qkv": [width, 3 * width]} if is_fused else {f"attn_{part}": [width, width] for part in "qkv"}
    return inputs | {"attn_norm": [width], "attn_output": [width, width]}


def gated(heads: int, suffix: str = "", *experts: int) -> Shapes:
    up = [heads * HEAD_SIZE, FEED_FORWARD]
    return {f"ffn_{part}{suffix}": [*shape, *experts] for part, shape in [("gate", up), ("up", up), ("down", up[::-1])]}


def transformer(
    architecture: str,
    heads: int,
    layers: list[Shapes],
    keys: dict[str, Value] | None = None,
    ends: Shapes | None = None,
) -> Written:
    """`ends` has the tensors outside the layers, besides the embedding and the last norm."""
    width = heads * HEAD_SIZE
    sizes: dict[str, Value] = {
        "block_count": len(layers),
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": FEED_FORWARD,
        "vocab_size": VOCABULARY,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    named = {f"{architecture}.{key}": value for key, value in (sizes | (keys or {})).items()}
    shapes = {"token_embd": [width, VOCABULARY], "output_norm": [width]} | (ends or {})
    shapes |= {f"blk.{number}.{name}": shape for number, layer in enumerate(layers) for name, shape in layer.items()}
    tensors = {name if name.endswith(".bias") else f"{name}.weight": shape for name, shape in shapes.items()}
    note = f"{len(layers)} layers, {heads} heads, {keys or ''}"
    return Written(architecture, named | {"tokenizer.ggml.model": "none"}, tensors, note)
