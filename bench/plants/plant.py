"""What a plant's declaration holds."""

from dataclasses import dataclass, field

from .edits import Edit
from .proofs import Case


@dataclass(frozen=True)
class Plant:
    # What its edits give to `planted()`.
    name: str
    fault: str
    edits: list[Edit]
    # Each must differ plainly with the plant on.
    triggers: list[Case]
    # Each lacks one thing that the fault needs, and must keep its bits.
    near_misses: list[Case]
    # Whether all configurations are wrong alike, so that the search gets the unplanted build too.
    needs_second_build: bool = False
    # Regular expressions that the finished finding's title must match.
    title: list[str] = field(default_factory=list)
    # The longest route that its finding may have once it is shrunk.
    most_steps: int | None = None
