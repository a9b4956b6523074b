"""False alarms on the built-in llama.cpp, how near its rounding comes to the limit, and a long run's resources."""

import json
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from .common import (
    REPOSITORY,
    Json,
    Word,
    build,
    children,
    heading,
    megabytes,
    planted,
    pplfuzz,
    result,
    row,
    smollm2,
    start,
)

KNOWN: list[Word] = ["--known", REPOSITORY / "corpora/regressions"]


def judge(title: str, summary: Json, log: Path) -> int:
    """The run must have had `--known` on corpora/regressions. Returns the number of other findings."""
    others = [finding for finding in summary["findings"] if finding["status"] == "new"]
    print(f"\n{title}: {summary['comparisons']} comparisons in {summary['seconds']:.0f} s")
    print(
        f"{summary['coverage']['verdicts']}; {summary['unconfirmed']} unconfirmed, {summary['dropped_models']} dropped"
    )
    print(f"{len(summary['findings']) - len(others)} listed bugs, {len(others)} other findings")
    for finding in others:
        print(f"  {finding['path']}: {finding['signature']}")

    records = defaultdict(list)
    for line in log.read_text().splitlines():
        record = json.loads(line)
        if record["verdict"] == "rounding" and record["expect"] == "close":
            records[record["precision"]].append(record)
    heading("Precision", "Rounding cases", "Median KL, typical", "At the 99th percentile", "Over a third of the limit")
    for precision, group in sorted(records.items()):
        medians = sorted(record["kl"]["median"] for record in group)
        near = sum(record["excess"] > 1 / 3 for record in group)
        row(
            [
                precision,
                len(group),
                f"{medians[len(medians) // 2]:.0e}",
                f"{medians[len(medians) * 99 // 100]:.0e}",
                near,
            ]
        )
    return len(others)


def count(generated: int, real: int, seed: int, fault: str | None, max_tokens: int | None) -> int:
    """With a planted fault this must fail, or it would show nothing by passing."""
    # Kept, so that whatever is found can be looked at.
    folder = Path(tempfile.mkdtemp(prefix="pplfuzz-alarms-"))
    others = 0
    common: list[Word] = [*KNOWN, "--a", planted(fault, folder) if fault else "builtin", "--seed", seed, "--json"]
    if max_tokens:
        common += ["--max-tokens", max_tokens]
    for title, runs, model in [("Generated models", generated, []), ("SmolLM2", real, ["-m", str(smollm2("q4_k_m"))])]:
        if runs:
            log = folder / f"{title}.jsonl"
            summary = pplfuzz("fuzz", *model, "--runs", runs, "--out", folder, "--log", log, *common)
            others += judge(title, summary, log)
    return int(others > 0)


def count_routes(routes: int, histories: int, seed: int, max_tokens: int | None) -> int:
    """Build 9222's server has bugs of its own, so its findings are listed to be read, and don't fail this."""
    folder = Path(tempfile.mkdtemp(prefix="pplfuzz-alarms-"))
    common: list[Word] = [*KNOWN, "--seed", seed, "--json"]
    if max_tokens:
        common += ["--max-tokens", max_tokens]
    others = {}
    kinds: list[tuple[str, int, list[Word]]] = [
        ("Long routes", routes, ["--vary", "slots"]),
        ("Histories", histories, ["--a", build(9222), "--engine", "server"]),
    ]
    for title, runs, words in kinds:
        if runs:
            log = folder / f"{title}.jsonl"
            summary = pplfuzz("fuzz", *words, "--runs", runs, "--out", folder, "--log", log, *common)
            others[title] = judge(title, summary, log)
    return int(others.get("Long routes", 0) > 0)


def soak(minutes: int, jobs: int) -> int:
    folder = Path(tempfile.mkdtemp(prefix="pplfuzz-soak-"))
    log, corpus = folder / "log.jsonl", folder / "corpus"
    fuzzer = start(
        "fuzz", "--time", f"{minutes}m", "-j", jobs, "--out", folder, "--corpus", corpus, "--log", log, "--json", *KNOWN
    )
    heading("Minute", "Fuzzer, MB", "Workers, MB", "Open files")
    began = time.monotonic()
    for minute in sorted({1, *range(5, minutes, 5), minutes - 1}):
        time.sleep(max(0.0, began + 60 * minute - time.monotonic()))
        workers = sum(megabytes(worker, "VmRSS") for worker in children(fuzzer.pid))
        files = len(os.listdir(f"/proc/{fuzzer.pid}/fd"))
        row([minute, f"{megabytes(fuzzer.pid, 'VmRSS'):.0f}", f"{workers:.0f}", files])
    summary = result(fuzzer)
    return int(judge(f"Seed {summary['seed']}", summary, log) > 0)
