"""Made-up faults of the matrix product, fainter than the rounding of quantized logits."""

from .edits import after_each_operation
from .plant import Plant
from .proofs import Probe

EDITS = after_each_operation("products.h", "spoil_product")
OPERATION = r"\bMUL_MAT(_ID)?\b"


def dot(weights: str) -> Plant:
    """The type is read from the switch, so one build serves for all of ggml's."""
    return Plant(
        f"dot-{weights}",
        f"The dot product of {weights.upper()} is 1% too large",
        EDITS,
        triggers=[Probe(f"product {weights} {shape} 1") for shape in ("1 0", "64 0", "64 2")],
        near_misses=[Probe(f"product {'f32' if weights == 'f16' else 'f16'} 64 0 1")],
        title=[OPERATION, rf"(?i)\b{weights}\b"],
    )


PLANTS = [
    *map(dot, ["q4_0", "q5_k", "q8_0"]),
    Plant(
        "tile-row",
        "Weight row 21 is 5% too large in the first tile of 16 tokens",
        EDITS,
        triggers=[Probe("product f32 16 0 1"), Probe("product q4_0 64 0 1")],
        near_misses=[Probe("product f32 15 0 1")],
        title=[OPERATION],
    ),
]
