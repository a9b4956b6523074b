"""The audit on a healthy build: its false alarms, the share of nodes that it checks, and what it costs."""

import json
import shlex
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from .alarms import KNOWN
from .common import Json, Word, heading, pplfuzz, row, smollm2
from .speed import PINS, SWITCHES, model

LEAST_SHARE = 0.95
MOST_COST = 3
REAL_TYPES = ["f16", "q8_0", "q4_k_m"]


def logged(folder: Path, *words: Word) -> tuple[Json, list[Json]]:
    log = folder / "log.jsonl"
    summary = pplfuzz("fuzz", "--out", folder, "--log", log, "--json", *words)
    return summary, [json.loads(line) for line in log.read_text().splitlines()]


def excess(node: Json) -> float:
    return float(node["error"] / node["limit"])


def generated(side: str, seconds: int, seed: int, folder: Path) -> bool:
    search: list[Word] = ["--a", side, "--vary", "kernels", "--time", seconds, "--seed", seed, *KNOWN]
    summary, records = logged(folder, *search)
    checked, unchecked, nearest = Counter[str](), Counter[str](), dict[str, Json]()
    for record in records:
        for audit in record["audits"]:
            checked[record["family"]] += audit["checked"]
            unchecked[record["family"]] += audit["unchecked"]
            if (node := audit["worst"]) and excess(node) <= 1:
                nearest[node["op"]] = max(node, nearest.get(node["op"], node), key=excess)
    alarms = [finding for finding in summary["findings"] if finding["status"] == "new"]
    types = sum(count > 0 for count in summary["coverage"]["weights"].values())
    print(f"\n{checked.total()} nodes in {len(records)} runs, on {types} types of weights")
    print(f"{len(summary['findings']) - len(alarms)} listed bugs, {len(alarms)} other findings")
    for finding in alarms:
        print(f"  {finding['path']}: {finding['title']}")
    shares = {family: nodes / (nodes + unchecked[family]) for family, nodes in checked.items() if nodes}
    heading("Family", "Nodes checked", "Share")
    for family, share in sorted(shares.items()):
        row([family, checked[family], f"{share:.1%}"])
    heading("Nearest to its limit", "Type", "Rounding", "Error over limit")
    for node in sorted(nearest.values(), key=excess, reverse=True)[:8]:
        row([node["op"], node["type"], node["rounding"], f"{excess(node):.2f}"])
    return not alarms and min(shares.values(), default=0) >= LEAST_SHARE


def real(side: str) -> bool:
    heading("SmolLM2", "Flags", "Verdict", "Nodes checked", "Unchecked", "Largest error over limit")
    verdicts = []
    for weights in REAL_TYPES:
        for flags in ["-fa on", "-fa off --no-repack", "-fa on -ctk q8_0 -ctv q4_0 -ub 16"]:
            audit = pplfuzz("audit", "-m", smollm2(weights), "--a", side, "--json", "--", *flags.split())
            verdicts.append(audit["verdict"])
            worst = max(map(excess, audit["ops"]), default=0)
            row([weights, f"`{flags}`", audit["verdict"], audit["checked"], audit["unchecked"], f"{worst:.2f}"])
    return set(verdicts) == {"rounding"}


def cost(side: str, folder: Path) -> bool:
    """A `repeat` case is two plain runs, and a `kernels` case is a plain run and an audited one."""
    heading("Model", "Tokens", "An audited run against a plain one")
    models = [(f"SmolLM2 {weights}", smollm2(weights), 128, 12) for weights in REAL_TYPES]
    for family in ["llama", "gpt-oss", "mamba2", "qwen3next"]:
        models += [
            (f"generated {family}", model(folder, family), tokens, 12_800 // tokens + 60) for tokens in (32, 512)
        ]
    ratios: list[float] = []
    for name, path, tokens, runs in models:
        flags = [*PINS, *shlex.split(f"-c {tokens} -b {tokens} -ub {tokens} --chunks 1 -fa on")]
        search: list[Word] = ["-m", path, "--a", f"{SWITCHES} {side}", "--runs", runs, "-j", 1, "--seed", 1]
        # In one search the two take turns, so a machine whose speed drifts slows both alike.
        records = logged(folder, *search, "--vary", "repeat,kernels", "--", *flags)[1]
        repeat, kernels = (
            statistics.median(it["seconds"] for it in records if it["relation"] == relation)
            for relation in ("repeat", "kernels")
        )
        ratios.append(2 * kernels / repeat - 1)
        row([name, tokens, f"{ratios[-1]:.1f} times"])
    return max(ratios) <= MOST_COST


def measure(side: str, seconds: int, seed: int, parts: list[str]) -> int:
    # Kept, so that whatever is found can be looked at.
    folder = Path(tempfile.mkdtemp(prefix="pplfuzz-audits-"))
    passes = ["generated" not in parts or generated(side, seconds, seed, folder), "real" not in parts or real(side)]
    passes.append("cost" not in parts or cost(side, folder))
    return int(not all(passes))
