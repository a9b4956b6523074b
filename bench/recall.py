"""How many bugs an unaided search finds again, once they are planted in the built-in llama.cpp's source."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from .bugs import Times, hits, summary
from .common import Word, heading, row, start
from .hunt import Bug, hunt
from .plants import made_up, real, unseen_first, unseen_second
from .plants.plant import Plant
from .plants.prefix import compiled, switched_on
from .plants.proofs import Change

# The source's own bugs are findings too, and must not end a search early.
MAX_FINDINGS = 1000
SETS = {"known": real.PLANTS, "first": unseen_first.PLANTS, "second": unseen_second.PLANTS, "made-up": made_up.PLANTS}
DECLARED = {plant.name: plant for plants in SETS.values() for plant in plants}


@dataclass(frozen=True)
class Options:
    only: list[str] | None
    set: str
    seeds: int | None
    limit: int | None
    parallel: int
    jobs: int | None
    build: Path | None


@dataclass(frozen=True)
class Table:
    title: str
    plants: list[Plant]
    seeds: int
    limit: int
    # The share of its searches that must find each plant.
    required: float


def named(name: str) -> Plant:
    if name in DECLARED:
        return DECLARED[name]
    if name.startswith("dot-"):
        return made_up.dot(name.removeprefix("dot-"))
    raise SystemExit(f"no plant is named {name}; there are {', '.join(DECLARED)}, and dot-TYPE for any weight type")


def chosen(options: Options) -> list[Table]:
    names = dict.fromkeys(name.lower() for name in options.only or [])
    plants = list(map(named, names)) or SETS[options.set]
    bugs = SETS["known"] + SETS["first"] + SETS["second"]
    tables = []
    for title, is_real, seeds, limit, required in [("Bug", True, 1, 300, 0), ("Made-up fault", False, 5, 120, 0.8)]:
        if its_plants := [plant for plant in plants if (plant in bugs) == is_real]:
            its_seeds = seeds if options.seeds is None else options.seeds
            tables.append(Table(title, its_plants, its_seeds, options.limit or limit, required))
    return tables


def prove(plant: Plant, on: Path, off: Path, work: Path) -> bool:
    is_proved = bool(plant.triggers)
    for cases, expected in [(plant.triggers, Change.PLAIN), (plant.near_misses, Change.NONE)]:
        for case in cases:
            if (change := case.change(on, off, work)) != expected:
                print(f"{plant.name} {change.value} in {case}, where a true plant {expected.value}", file=sys.stderr)
                is_proved = False
    print(f"{plant.name}: {'live' if is_proved else 'NOT as declared'}", file=sys.stderr)
    return is_proved


def as_bug(plant: Plant, on: Path, off: Path) -> Bug:
    # Releases before `--base` can only compare the two builds.
    has_base = plant.needs_second_build and "--base" in start("fuzz", "--help").communicate()[0]
    bad = [on, off] if plant.needs_second_build and not has_base else [on]
    bug = Bug(plant.name, bad, [off], lambda _: True, [], has_base=has_base, must_recur=True, title=plant.title)
    return replace(bug, most_steps=plant.most_steps)


def report(table: Table, found: dict[str, Times]) -> bool:
    heading(table.title, "Plant", "Found, and median time", "Each seed, in seconds")
    every = [found[plant.name] for plant in table.plants]
    for plant, times in zip(table.plants, every, strict=True):
        each_seed = ", ".join("-" if seconds is None else f"{seconds:.1f}" for seconds in times)
        row([plant.fault, f"`{plant.name}`", summary(times, table.limit), each_seed])
    searches = f"{sum(map(hits, every))} of {len(every) * table.seeds} searches of {table.limit} s"
    row(["Total", f"{sum(hits(times) > 0 for times in every)} of {len(every)} found", searches, ""])
    return all(hits(times) >= table.required * table.seeds for times in every)


def hunt_all(tables: list[Table], bugs: dict[str, Bug], options: Options) -> dict[str, Times]:
    words: list[Word] = ["--max-findings", MAX_FINDINGS]
    if options.jobs:
        words += ["-j", options.jobs]
    searches = [
        (bugs[plant.name], seed, table.limit)
        for table in tables
        for plant in table.plants
        for seed in range(1, table.seeds + 1)
    ]
    found: dict[str, Times] = {name: [] for name in bugs}
    with ThreadPoolExecutor(options.parallel) as pool:
        times = pool.map(lambda search: hunt(search[0], search[1], search[2], words, shrink=False), searches)
        for (bug, *_), seconds in zip(searches, times, strict=True):
            found[bug.name].append(seconds)
    return found


def measure(options: Options) -> int:
    tables = chosen(options)
    plants = [plant for table in tables for plant in table.plants]
    edits = [edit for plant in DECLARED.values() for edit in plant.edits]
    off = (options.build or compiled(edits)).resolve()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        # The search sees these paths, so they are numbered and not named.
        on = {plant.name: switched_on(off, plant.name, work / str(number)) for number, plant in enumerate(plants)}
        if unproved := [plant.name for plant in plants if not prove(plant, on[plant.name], off, work)]:
            raise SystemExit(f"not planted as declared in {off}: {', '.join(unproved)}")
        if options.seeds == 0:
            return 0
        found = hunt_all(tables, {plant.name: as_bug(plant, on[plant.name], off) for plant in plants}, options)
    passes = [report(table, found) for table in tables]
    return int(not all(passes))
