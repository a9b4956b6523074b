"""How soon an unaided search finds real bugs and planted faults. Only here and in the tests are they known."""

import json
import statistics
import tempfile
from pathlib import Path

from . import common
from .common import Json, Word, build, heading, row
from .hunt import Bug, hunt

# Each search has one part of the guidance more than the last.
SEARCHES: dict[str, list[Word]] = {
    "uniform": ["--without", "budget,novelty,steer"],
    "budget": ["--without", "novelty,steer"],
    "novelty": ["--without", "steer"],
    "default": [],
    "pool": ["--corpus", "corpus"],
}
# What each planted fault must shrink to.
THRESHOLDS = {
    "drift": ["rounding: ", " -c 3 "],
    "ubatch": ["wrong: ", " -c 3 ", " -ub 1 "],
    "threads": ["wrong: ", " -c 3 ", "passes at 7 threads", "fails at 8"],
    "long": ["refused: ", "passes at 4,750 tokens, fails at 4,751"],
}

Times = list[float | None]


def wrong_on(stored: Json) -> Json:
    """The family and shape of the model on which the finding has wrong logits; empty for any other verdict."""
    recipe = stored["minimal"]["case"]["a"]["model"]["generated"]["recipe"]
    is_wrong = stored["minimal"]["comparison"]["verdict"] in ("wrong", "non-finite")
    return {"family": recipe["family"], **recipe["shape"]} if is_wrong else {}


def has_several_groups(stored: Json) -> bool:
    return all(wrong_on(stored).get(dimension, 1) > 1 for dimension in ("ssm_groups", "ssm_heads_per_group"))


def removes_one_token(stored: Json) -> bool:
    route = stored["minimal"]["case"]["b"].get("route")
    is_it = isinstance(route, dict) and (route.get("redo", {}).get("count") == 1 or '"remove"' in json.dumps(route))
    return bool(wrong_on(stored)) and is_it


def is_qwen3next(stored: Json) -> bool:
    return wrong_on(stored).get("family") == "qwen3next"


def is_rwkv7(stored: Json) -> bool:
    return wrong_on(stored).get("family") == "rwkv7"


def is_tokenizer_crash(stored: Json) -> bool:
    return bool(stored["cause"].startswith("crash in the tokenizer"))


def real_bugs(only: list[str] | None) -> list[Bug]:
    bugs = [
        Bug("qwen3next-decay", [build(7880)], [build(8224)], is_qwen3next, []),
        Bug("rwkv7-threads", [build(8224)], [build(8646)], is_rwkv7, ["RWKV_WKV7"]),
        Bug("mamba2-groups", [build(6191), build(6999)], [build(6441), build(6999)], has_several_groups, ["SSM_SCAN"]),
        Bug("remove-last-token", [build(6999)], [build(7126)], removes_one_token, []),
        # Both builds overflow the stack on other patterns, and all such overflows have one signature.
        Bug("tokenizer-stack", [build(8646)], [build(9222)], is_tokenizer_crash, ["SIGSEGV"], has_base=True),
    ]
    return [bug for bug in bugs if not only or bug.name in only]


def hunts(bug: Bug, seeds: int, limit: int, options: list[Word], shrink: bool) -> Times:
    return [hunt(bug, seed, limit, options, shrink) for seed in range(1, seeds + 1)]


def hits(times: Times) -> int:
    return sum(seconds is not None for seconds in times)


def summary(times: Times, limit: int) -> str:
    median = statistics.median(float("inf") if seconds is None else seconds for seconds in times)
    return f"{hits(times)} of {len(times)}, " + (f"{median:.1f} s" if median <= limit else f"over {limit} s")


def find_and_shrink(bugs: list[Bug], seeds: int, limit: int) -> int:
    found = {bug.name: hunts(bug, seeds, limit, [], shrink=True) for bug in bugs}
    heading("Bug", "Found, and median time", "Each seed, in seconds")
    for name, times in found.items():
        row([name, summary(times, limit), ", ".join("-" if each is None else f"{each:.1f}" for each in times)])
    return int(any(hits(times) < 0.8 * seeds for times in found.values()))


def real(seeds: int, limit: int, only: list[str] | None) -> int:
    return find_and_shrink(real_bugs(only), seeds, limit)


def guidance(seeds: int, limit: int, only: list[str] | None, searches: list[str]) -> int:
    bugs = real_bugs(only)
    heading("Search", *(bug.name for bug in bugs), "Found", "Geometric mean, a miss counting as the limit")
    for name in searches:
        found = [hunts(bug, seeds, limit, SEARCHES[name], shrink=False) for bug in bugs]
        every = [seconds for times in found for seconds in times]
        mean = statistics.geometric_mean(seconds or limit for seconds in every)
        row([name, *(summary(times, limit) for times in found), f"{hits(every)} of {len(every)}", f"{mean:.1f} s"])
    return 0


def planted(seeds: int, limit: int, only: list[str] | None) -> int:
    bugs, real_build = [], build(9222)
    with tempfile.TemporaryDirectory() as folder:
        for fault in only or THRESHOLDS:
            prefix = common.planted(fault, Path(folder))
            bad = [real_build, prefix] if fault == "drift" else [prefix]
            # The replay on the real build tells the fault from that build's own bugs.
            bugs.append(Bug(fault, bad, [real_build], lambda _: True, THRESHOLDS[fault], expect="identical"))
        return find_and_shrink(bugs, seeds, limit)
