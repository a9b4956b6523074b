"""The benchmarks' command line. Each prints a Markdown table."""

import argparse
from pathlib import Path

from . import alarms, audits, bugs, coverage, device, recall, speed


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, meaning in [
        ("bugs", "time to find real bugs of old builds, with no hint"),
        ("guidance", "the same, from uniform sampling to all of the guidance"),
        ("planted", "time to find planted faults, and what they shrink to"),
    ]:
        command = commands.add_parser(name, help=meaning)
        command.add_argument("--seeds", type=int, default=5)
        command.add_argument("--limit", type=int, default=120, help="seconds of search in a run")
        command.add_argument("--only", nargs="+", help="names of bugs or faults")
    commands.choices["guidance"].add_argument(
        "--searches", nargs="+", choices=bugs.SEARCHES, default=list(bugs.SEARCHES)
    )
    command = commands.add_parser("recall", help="how many bugs are found again, once planted in the built-in source")
    choice = command.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", help="names of plants; dot-TYPE takes any weight type")
    meaning = "known: real bugs that shaped the search; first, second: real bugs chosen blind; made-up: kernel faults"
    choice.add_argument("--set", choices=recall.SETS, default="known", help=meaning)
    choice.add_argument("--made-up", dest="set", action="store_const", const="made-up", help="as --set made-up")
    command.add_argument("--seeds", type=int, help="1, or 5 for a made-up fault; 0 only proves the plants live")
    command.add_argument("--limit", type=int, help="seconds of search in a run: 300, or 120 for a made-up fault")
    command.add_argument("--parallel", type=int, default=1, help="searches at once")
    command.add_argument("--jobs", type=int, help="jobs of each search")
    command.add_argument("--build", type=Path, metavar="PREFIX", help="a copy of recall/prefix in the test cache")
    command = commands.add_parser("alarms", help="false alarms on the built-in llama.cpp")
    command.add_argument("--generated", type=int, default=20_000, help="comparisons on generated models")
    command.add_argument("--real", type=int, default=200, help="comparisons on SmolLM2 Q4_K_M")
    command.add_argument("--seed", type=int, default=1)
    command.add_argument("--planted", metavar="FAULT", help="run on a fault of tests/planted, which must fail")
    command = commands.add_parser("routes", help="false alarms on long routes, and through llama-server")
    command.add_argument("--routes", type=int, default=20_000, help="on the built-in llama.cpp")
    command.add_argument("--histories", type=int, default=2_000, help="of requests to build 9222's server")
    command.add_argument("--seed", type=int, default=1)
    for name in ["alarms", "routes"]:
        commands.choices[name].add_argument("--max-tokens", type=int)
    command = commands.add_parser("audits", help="the audit's false alarms, coverage and cost")
    command.add_argument("--side", default="builtin", help="a healthy build, with any flags")
    command.add_argument("--seconds", type=int, default=60, help="of search on generated models")
    command.add_argument("--seed", type=int, default=1)
    parts = ["generated", "real", "cost"]
    command.add_argument("--only", nargs="+", choices=parts, default=parts)
    command = commands.add_parser("coverage", help="lines of llama.cpp that a run executes, beside test-llama-archs")
    command.add_argument("--minutes", type=float, default=10, help="of search by each pplfuzz")
    command.add_argument("--seed", type=int, default=1)
    command.add_argument("--release", type=Path, metavar="PATH", help="an older pplfuzz, to measure as well")
    command.add_argument("--only", nargs="+", choices=list(coverage.TITLES), help="a verdict needs current and archs")
    command = commands.add_parser("device", help="a default search on a GPU, beside an older pplfuzz")
    command.add_argument("side", help="a build that has a GPU, with any flags")
    command.add_argument("--release", type=Path, metavar="PATH", help="an older pplfuzz")
    command.add_argument("--seconds", type=int, default=60)
    command.add_argument(
        "--warm-up", type=int, default=0, metavar="SECONDS", help="of the same search first, for the shaders"
    )
    command.add_argument("--seed", type=int, default=1)
    command.add_argument("--out", type=Path, metavar="DIR", help="where to keep the logs and the findings")
    command = commands.add_parser("kernel", help="time to find a kernel's bug that is live in a build, with no hint")
    command.add_argument("bad", type=Path, help="the build that has it")
    command.add_argument("fixed", type=Path, help="the same without it")
    command.add_argument("operation", help="as ggml names it")
    command.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    command.add_argument("--limit", type=int, default=300, help="seconds of search in a run")
    command = commands.add_parser("soak", help="memory, open files and false alarms over a long campaign")
    command.add_argument("--minutes", type=int, default=30)
    command.add_argument("--jobs", type=int, default=1)
    command = commands.add_parser("speed", help="speed and memory, beside the stock loop")
    command.add_argument("--only", nargs="+", choices=list(speed.MEASURES), default=list(speed.MEASURES))

    given = parser.parse_args()
    match given.command:
        case "bugs":
            return bugs.real(given.seeds, given.limit, given.only)
        case "guidance":
            return bugs.guidance(given.seeds, given.limit, given.only, given.searches)
        case "planted":
            return bugs.planted(given.seeds, given.limit, given.only)
        case "recall":
            del given.command
            return recall.measure(recall.Options(**vars(given)))
        case "alarms":
            return alarms.count(given.generated, given.real, given.seed, given.planted, given.max_tokens)
        case "routes":
            return alarms.count_routes(given.routes, given.histories, given.seed, given.max_tokens)
        case "audits":
            return audits.measure(given.side, given.seconds, given.seed, given.only)
        case "coverage":
            return coverage.measure(given.minutes, given.seed, given.release, given.only)
        case "device":
            return device.speed(given.side, given.release, given.seconds, given.warm_up, given.seed, given.out)
        case "kernel":
            bad, fixed = given.bad.resolve(), given.fixed.resolve()
            return device.kernel_bug(bad, fixed, given.operation, given.seeds, given.limit)
        case "soak":
            return alarms.soak(given.minutes, given.jobs)
        case _:
            return speed.measure(given.only)


raise SystemExit(main())
