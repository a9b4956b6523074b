"""How soon an unaided search finds real bugs and planted faults. Only here and in the tests are they known."""

import json
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .common import REPOSITORY, Json, Word, build, heading, result, row, start

EVERYTHING = "budget,novelty,pool,steer"
ABLATIONS = [EVERYTHING, *EVERYTHING.split(",")]


@dataclass(frozen=True)
class Bug:
    name: str
    search: list[Word]
    # Options for `replay` under which its finding must be clean.
    fixed: list[Word]
    # Old builds hold other bugs too. This gets a finding's `finding.json` and what was printed of it.
    looks_like: Callable[[Json, str], bool]


@dataclass(frozen=True)
class Hit:
    seconds: float
    printed: str


def is_wrong(printed: str) -> bool:
    return printed.startswith(("wrong", "non-finite"))


def field(printed: str, label: str) -> str:
    return next((line[13:] for line in printed.splitlines() if line.startswith(f"  {label} ")), "")


def real_bugs() -> list[Bug]:
    def wrong_in(family: str, detail: str = "") -> Callable[[Json, str], bool]:
        return lambda _, printed: is_wrong(printed) and field(printed, "model").startswith(family) and detail in printed

    return [
        Bug("qwen3next-decay", ["--a", build(7880)], ["--build", build(8224)], wrong_in("qwen3next")),
        Bug("rwkv7-threads", ["--a", build(8224)], ["--build", build(8646)], wrong_in("rwkv7", "WKV")),
        Bug(
            "mamba2-groups",
            ["--a", build(6191), "--b", build(6999), "--expect", "close"],
            ["--build-a", build(6441), "--build-b", build(6999)],
            lambda _, printed: is_wrong(printed) and "SSM_SCAN" in printed and "ssm_groups=1 " not in printed,
        ),
        Bug(
            "remove-last-token",
            ["--a", build(6999)],
            ["--build", build(7126)],
            lambda _, printed: is_wrong(printed) and "decode 1 more and remove" in printed,
        ),
        Bug(
            "tokenizer-stack",
            ["--a", build(8646)],
            ["--build", build(9222)],
            lambda stored, _: stored["cause"] == "crash in the tokenizer with the qwen2 pre-tokenizer",
        ),
    ]


def hunt(bug: Bug, seed: int, limit: int, options: list[Word]) -> Hit | None:
    """Stops at the first finding that looks like the bug and replays clean on the fixed build."""
    with tempfile.TemporaryDirectory() as out:
        arguments = [*bug.search, *options, "--time", limit, "--seed", seed, "--out", out, "--json"]
        fuzzer = start("fuzz", *arguments, log=subprocess.PIPE)
        printed, hit = "", None
        for line in fuzzer.stderr or []:
            printed = printed + line if line.startswith(" ") else line
            if not line.startswith("  next "):
                continue
            folder = Path(printed.splitlines()[0].split(": ", 1)[1])
            stored = json.loads((folder / "finding.json").read_text()) if folder.exists() else None
            if stored and bug.looks_like(stored, printed) and start("replay", folder, *bug.fixed).wait() == 0:
                hit = Hit(stored["origin"]["seconds"], printed)
                fuzzer.send_signal(signal.SIGINT)
                break
        result(fuzzer)
    hit = hit if hit and hit.seconds <= limit else None
    print(f"{bug.name} {options or ''} seed {seed}: {f'{hit.seconds:.1f} s' if hit else 'missed'}", file=sys.stderr)
    return hit


def summary(hits: list[Hit | None], limit: int) -> str:
    median = statistics.median(hit.seconds if hit else float("inf") for hit in hits)
    return f"{sum(map(bool, hits))} of {len(hits)}, " + (f"{median:.1f} s" if median <= limit else f"over {limit} s")


def chosen(bugs: list[Bug], only: list[str] | None) -> list[Bug]:
    return [bug for bug in bugs if not only or bug.name in only]


def hunts(bug: Bug, seeds: int, limit: int, options: list[Word]) -> list[Hit | None]:
    return [hunt(bug, seed, limit, options) for seed in range(1, seeds + 1)]


def real(seeds: int, limit: int, only: list[str] | None) -> int:
    found = {bug.name: hunts(bug, seeds, limit, []) for bug in chosen(real_bugs(), only)}
    heading("Bug", "Found, and median time", "Each seed, in seconds")
    for name, hits in found.items():
        row([name, summary(hits, limit), ", ".join(f"{hit.seconds:.0f}" if hit else "-" for hit in hits)])
    return int(any(sum(map(bool, hits)) < 0.8 * seeds for hits in found.values()))


def guidance(seeds: int, limit: int, only: list[str] | None, without: list[str]) -> int:
    variants: dict[str, list[Word]] = {"Guided": []}
    variants |= {"Uniform" if parts == EVERYTHING else f"Without {parts}": ["--without", parts] for parts in without}
    rows = [
        [bug.name, *(summary(hunts(bug, seeds, limit, options), limit) for options in variants.values())]
        for bug in chosen(real_bugs(), only)
    ]
    heading("Bug", *variants)
    for cells in rows:
        row(cells)
    return 0


def planted(seeds: int, limit: int, only: list[str] | None) -> int:
    """A hit counts only when it is shrunk to the fault's exact threshold."""
    thresholds = {
        "drift": ["rounding", " -c 3 "],
        "ubatch": ["wrong", " -c 3 ", " -ub 1 "],
        "threads": ["wrong", " -c 3 ", "passes at 7 threads", "fails at 8"],
        "long": ["refused", "passes at 4,750 tokens, fails at 4,751"],
        "flaky": ["wrong", "passes at 39 tokens, fails at 40"],
    }

    def shows(words: list[str]) -> Callable[[Json, str], bool]:
        return lambda _, printed: printed.startswith(words[0]) and all(word in printed for word in words[1:])

    rows, real_build = [], build(9222)
    with tempfile.TemporaryDirectory() as folder:
        for fault in only or thresholds:
            prefix = Path(folder, fault)
            subprocess.run([REPOSITORY / "tests/planted/build", real_build, fault, prefix], check=True)
            bug = Bug(fault, ["--a", prefix], ["--build", real_build], shows(thresholds[fault]))
            if fault == "drift":
                both: list[Word] = ["--build-a", real_build, "--build-b", real_build]
                bug = Bug(fault, ["--a", real_build, "--b", prefix], both, bug.looks_like)
            rows.append((fault, hunts(bug, seeds, limit, [])))
    heading("Planted fault", "Found and shrunk to its threshold, and median time")
    for fault, hits in rows:
        row([fault, summary(hits, limit)])
    return int(any(sum(map(bool, hits)) < 0.8 * seeds for _, hits in rows))
