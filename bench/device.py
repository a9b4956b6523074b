"""How well a default search uses a GPU, beside an older pplfuzz; and whether it finds a kernel bug that is live there."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .bugs import hits, summary
from .common import Json, heading, result, row
from .hunt import Bug, hunt

STEP_SECONDS = 0.01
# For the builds to open, which `--time` doesn't count.
OPENING_SECONDS = 2


@dataclass(frozen=True)
class Run:
    summary: Json
    log: list[Json]
    # By nvidia-smi, where there is one.
    busy: float | None


def default_run(program: str, side: str, seconds: int, seed: int, out: Path) -> Run:
    """It is interrupted once the search is over, since only that is measured."""
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
    watcher = subprocess.Popen(query, stdout=subprocess.PIPE, text=True) if shutil.which(query[0]) else None
    log = out.with_suffix(".jsonl")
    words = ["fuzz", "--a", side, "--time", seconds, "--seed", seed, "--out", out, "--log", log, "--json"]
    fuzzer = subprocess.Popen([program, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        fuzzer.communicate(timeout=seconds + OPENING_SECONDS)
    except subprocess.TimeoutExpired:
        fuzzer.send_signal(signal.SIGINT)
    samples = []
    if watcher:
        watcher.terminate()
        samples = [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]
    busy = sum(samples) / len(samples) / 100 if samples else None
    return Run(result(fuzzer), [json.loads(line) for line in log.read_text().splitlines()], busy)


def decode_share(run: Run, seconds: int) -> float:
    """The share of the time in which some job was in decode, at the least.

    Each moment counts for the one case, of those then running, that spent most of its time in decode. Cases with a side
    on the CPU, and the work on findings, count for nothing.
    """
    if not run.log or "began" not in run.log[0]:
        # An older pplfuzz has one job, whose last case may outlast the search.
        return min(1.0, float(run.summary["timing"]["decoding"] / seconds))
    shares = [0.0] * int(seconds / STEP_SECONDS)
    for case in (case for case in run.log if "-dev none" not in case["a"] + case["b"]):
        for step in range(int(case["began"] / STEP_SECONDS), int((case["began"] + case["seconds"]) / STEP_SECONDS)):
            if step < len(shares):
                shares[step] = max(shares[step], case["decoding"] / case["seconds"])
    return sum(shares) / len(shares)


def speed(side: str, release: Path | None, seconds: int, warm_up: int, seed: int, out: Path | None) -> int:
    programs = {"this pplfuzz": os.environ["PPLFUZZ"]} | ({"the release": str(release)} if release else {})
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for number, (name, program) in enumerate(programs.items()):
            if warm_up:
                default_run(os.path.abspath(program), side, warm_up, seed, folder / f"warm-up-{number}")
            runs[name] = default_run(os.path.abspath(program), side, seconds, seed, folder / f"run-{number}")
    heading("Program", "Comparisons", "Against the last", "In decode", "GPU busy", "The workers' seconds")
    last = max(1, list(runs.values())[-1].summary["comparisons"])
    for name, run in runs.items():
        count, workers = run.summary["comparisons"], run.summary["timing"].get("workers", {})
        busy = "-" if run.busy is None else f"{run.busy:.0%}"
        profile = ", ".join(f"{stage} {time:.0f}" for stage, time in workers.items())
        row([name, count, f"{count / last:.1f} times", f"{decode_share(run, seconds):.0%}", busy, profile])
    for finding in runs["this pplfuzz"].summary["findings"]:
        print(f"{finding['found_after_seconds']:.0f} s: {finding['title']}")
    return 0


def kernel_bug(bad: Path, fixed: Path, operation: str, seeds: list[int], limit: int) -> int:
    """A hit counts if it replays clean on the fixed build, and shrinks to a finding whose title names the operation."""

    def names_it(stored: Json) -> bool:
        audits = [stored["minimal"]["comparison"][side].get("audit") or {} for side in "ab"]
        nodes = [audit.get("worst") or {} for audit in audits]
        return any(node.get("op") == operation and node["error"] > node["limit"] for node in nodes)

    bug = Bug(operation, [bad], [fixed], names_it, [], must_recur=True, title=[rf"\b{operation}\b"], most_steps=8)
    times = [hunt(bug, seed, limit, ["--max-findings", 1000], shrink=False) for seed in seeds]
    heading("Operation", "Found, and median time")
    row([operation, summary(times, limit)])
    return int(hits(times) * 3 < len(times) * 2)
