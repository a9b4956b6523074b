"""Changes to llama.cpp's source, as data."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

CPU = "ggml/src/ggml-cpu/ggml-cpu.c"
OPERATIONS = "ggml/src/ggml-cpu/ops.cpp"


@dataclass(frozen=True)
class Edit:
    """C and C++ text may call `planted(NAME)`, and include the files of `code/` as "plants/FILE"."""

    file: str
    anchor: str
    before: str = ""
    after: str = ""
    instead: str | None = None
    # How often the anchor occurs. Each place is edited.
    count: int = 1


def include(header: str, file: str, anchor: str) -> Edit:
    return Edit(file, anchor, before=f'\n#include "plants/{header}"\n')


def after_each_operation(header: str, function: str) -> list[Edit]:
    """Every thread calls the function, whichever kernel did the work."""
    return [
        include(header, CPU, "static int ggml_cpu_try_fuse_ops("),
        Edit(CPU, "ggml_compute_forward(&params, node);", after=f" {function}(&params, node);"),
    ]


def edited(text: str, edits: list[Edit]) -> str:
    """Anchors are sought in the original text, so that plants can share one and their order doesn't matter."""
    changes = []
    for edit in edits:
        if (found := text.count(edit.anchor)) != edit.count:
            raise SystemExit(f"{edit.file} has the anchor {edit.anchor!r} {found} times, not {edit.count}")
        end = 0
        for _ in range(edit.count):
            start = text.index(edit.anchor, end)
            end = start + len(edit.anchor)
            changes += [(start, start, edit.before), (end, end, edit.after)]
            if edit.instead is not None:
                changes.append((start, end, edit.instead))
    pieces, done = [], 0
    for start, end, new in sorted(change for change in changes if change[0] < change[1] or change[2]):
        if start < done:
            raise SystemExit(f"two edits of {edits[0].file} overlap at {text[start:done]!r}")
        pieces += [text[done:start], new]
        done = end
    return "".join(pieces) + text[done:]


def edited_files(source: Path, edits: Iterable[Edit]) -> dict[str, bytes]:
    by_file = defaultdict(list)
    for edit in dict.fromkeys(edits):
        by_file[edit.file].append(edit)
    files = {}
    for file, its_edits in by_file.items():
        if not (source / file).is_file():
            raise SystemExit(f"{source} has no {file}, where the anchor {its_edits[0].anchor!r} should be")
        switch = "" if file.endswith(".txt") else '#include "plants/switch.h"\n'
        files[file] = (switch + edited((source / file).read_text("utf-8"), its_edits)).encode()
    return files
