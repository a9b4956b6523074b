"""Speed and memory. Both sides of each ratio are measured here, in one run, on the same build."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .common import REPOSITORY, Json, Word, build, children, heading, megabytes, pplfuzz, result, row, smollm2, start

Row = tuple[str, str, str]

SECONDS = 10
# Every knob that the search would otherwise draw, at its default.
PINS = shlex.split("-t 1 -ctk f16 -ctv f16 -no-kvu --swa-full --repack --mmap")
SWITCHES = "LLAMA_GRAPH_REUSE_DISABLE=0"
SMALL_CASE = shlex.split("-c 64 -b 64 --chunks 1 -fa off")
STOCK_ENVIRONMENT = os.environ | {"OMP_WAIT_POLICY": "passive"}
# C-Vise is stopped after this many times our own time.
MOST_RATIO = 60


def text(folder: Path, size: int) -> Path:
    prose = (REPOSITORY / "corpora/seeds/prose.txt").read_text().encode("ascii", "ignore")
    path = folder / f"{size}.txt"
    path.write_bytes((prose * (size // len(prose) + 1))[:size])
    return path


def model(folder: Path, family: str, *settings: str) -> Path:
    path = folder / f"{family}-{len(settings)}.gguf"
    pplfuzz("model", "new", family, "-o", path, "--json", *(f"--set={setting}" for setting in settings))
    return path


def campaign(folder: Path, *words: Word) -> Json:
    return pplfuzz("fuzz", "--seed", 1, "--out", tempfile.mkdtemp(dir=folder), "--json", *words)


def small_case(folder: Path, jobs: int) -> Json:
    sides = ["--a", f"{SWITCHES} {build(9222)} -ub 64", "--b", f"{SWITCHES} -ub 32", "--expect", "close"]
    small = model(folder, "llama", "width=64")
    return campaign(folder, "-m", small, *sides, "--time", SECONDS, "-j", jobs, "--", *SMALL_CASE, *PINS)


def rate(summary: Json) -> float:
    return float(summary["comparisons"] / summary["seconds"])


@contextmanager
def one_core() -> Iterator[None]:
    """Children inherit it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def stock_rate(folder: Path) -> float:
    command: list[str | Path] = [build(9222) / "bin/llama-perplexity", "-fit", "off", "--no-warmup", *SMALL_CASE, *PINS]
    command += ["-m", model(folder, "llama", "width=64"), "-f", text(folder, 256)]
    began, comparisons = time.monotonic(), 0
    while time.monotonic() - began < SECONDS:
        for ubatch in ("64", "32"):
            subprocess.run([*command, "-ub", ubatch], capture_output=True, check=True, env=STOCK_ENVIRONMENT)
        comparisons += 1
    return comparisons / (time.monotonic() - began)


def stock_loop(folder: Path) -> list[Row]:
    with one_core():
        summary, stock = small_case(folder, 1), stock_rate(folder)
    ours, share = rate(summary), summary["timing"]["decoding"] / summary["seconds"]
    limit = f"{ours / share / stock:.1f} times, as decode takes {share:.0%}"
    return [
        (
            "Comparisons a second on one core, against the stock loop",
            "20 times",
            f"{ours / stock:.1f} times: {ours:.0f} against {stock:.1f}",
        ),
        ("The same if nothing but `llama_decode` took time", "", limit),
    ]


def two_jobs(folder: Path) -> list[Row]:
    one, two = rate(small_case(folder, 1)), rate(small_case(folder, 2))
    return [("Two jobs against one", "1.8 times", f"{two / one:.2f} times: {two:.0f} against {one:.0f} a second")]


def decode_share(folder: Path) -> list[Row]:
    def share(summary: Json) -> str:
        timing = summary["timing"]
        whole = (timing["decoding"] + timing["decoding_for_findings"]) / summary["seconds"]
        return f"{timing['decoding'] / timing['searching']:.0%} searching; {whole:.0%} with the work on findings"

    real = campaign(folder, "-m", smollm2("q8_0"), "-j", 1, "--time", 40)
    generated = campaign(folder, "-j", 1, "--time", 60)
    return [
        ("Share of a job's time in decode, on SmolLM2 Q8_0", "90%", share(real)),
        ("The same in a default campaign", "70%", share(generated)),
        ("Start to first comparison", "under 1 s", f"{generated['timing']['first_comparison']:.2f} s"),
    ]


def searching_share(folder: Path) -> list[Row]:
    """A default campaign that is told of upstream's bugs."""
    summary = campaign(folder, "-j", 2, "--known", REPOSITORY / "corpora/regressions")
    searching, learning = (summary["timing"][part] / (2 * summary["seconds"]) for part in ("searching", "learning"))
    # Architectures are learned once for a build, so the share depends on what the cache holds.
    shares = f"{searching:.0%}, and {learning:.0%} learning architectures"
    return [("Share of a default campaign spent searching, with `--known`", "75%", shares)]


def shrinking(folder: Path) -> list[Row]:
    """The Qwen3-Next bug of build 7880, from the same model, text and flags."""
    hybrid, data, flags = model(folder, "qwen3next"), text(folder, 20_000), "-c 256 -b 256 -t 1 -fa off"
    sides = ["--a", f"{build(7880)} -ub 1 {flags}", "--b", f"-ub 512 {flags}", "--expect", "close"]
    summary = pplfuzz("shrink", "-m", hybrid, "-f", data, *sides, "--out", folder / "shrunk", "--json")
    ours, our_bytes = (
        summary["timing"]["first_minimal"],
        Path(summary["findings"][0]["path"], "data.txt").stat().st_size,
    )

    test = folder / "differs.sh"
    tool = f"{build(7880)}/bin/llama-perplexity -fit off --no-warmup -m {hybrid} -f {data.name} {flags} --chunks 1"
    test.write_text(f"""#!/bin/sh
last() {{ {tool} -ub "$1" 2>/dev/null | grep -o '\\][0-9.]*,' | tail -n 1 | tr -d '],'; }}
a=$(last 1) && [ -n "$a" ] && b=$(last 512) && [ -n "$b" ] && awk "BEGIN {{ exit !($a / $b > 1.001 || $b / $a > 1.001) }}"
""")
    test.chmod(0o755)
    began = time.monotonic()
    command = ["cvise", "--not-c", "--n", str(os.cpu_count()), test.name, data.name]
    quiet = subprocess.DEVNULL
    reducer = subprocess.Popen(
        command, cwd=folder, env=STOCK_ENVIRONMENT, stdout=quiet, stderr=quiet, start_new_session=True
    )
    try:
        if reducer.wait(MOST_RATIO * ours) != 0:
            raise SystemExit("C-Vise failed")
    except subprocess.TimeoutExpired:
        os.killpg(reducer.pid, signal.SIGKILL)
    theirs, state = time.monotonic() - began, "unfinished" if reducer.returncode is None else "finished"
    figures = f"{theirs / ours:.0f} times: {our_bytes} bytes in {ours:.1f} s ({summary['seconds']:.1f} s with reports)"
    figures += f", against {data.stat().st_size} bytes in {theirs:.0f} s, {state}"
    return [("20 kB to a minimal reproducer, against C-Vise", "30 times, no larger", figures)]


def memory(folder: Path) -> list[Row]:
    """Peak resident sizes of the fuzzer and both workers, less two of llama.cpp alone."""
    wide, prefix, baseline = (
        model(folder, "llama", "vocabulary=150000", "width=32", "layers=1"),
        build(9222),
        folder / "decode",
    )
    link = [
        f"-I{prefix}/include",
        f"-L{prefix}/lib",
        f"-Wl,-rpath,{prefix}/lib",
        "-lllama",
        "-Wl,--allow-shlib-undefined",
    ]
    subprocess.run(["cc", REPOSITORY / "bench/decode.c", "-o", baseline, *link], check=True)
    alone = int(subprocess.run([baseline, wide, "8192", "512"], capture_output=True, check=True).stdout) / 1024

    def above(chunks: int) -> str:
        sides = ["--a", f"{SWITCHES} {prefix} -ctk f16", "--b", f"{SWITCHES} -ctk f32", "--expect", "close"]
        flags = [*PINS, "-c", "8192", "-b", "512", "-ub", "512", "-fa", "on", "--chunks", str(chunks)]
        limits: list[Word] = ["--runs", 1, "-j", 1, "--max-tokens", 8192 * chunks]
        fuzzer = start("fuzz", "-m", wide, *sides, *limits, "--out", folder / "wide", "--json", "--", *flags)
        peak = 0.0
        while fuzzer.poll() is None:
            peak = max(peak, sum(megabytes(process, "VmHWM") for process in [fuzzer.pid, *children(fuzzer.pid)]))
            time.sleep(0.1)
        result(fuzzer)
        return f"{peak - 2 * alone:.0f} MB at {chunks} chunks"

    figures = f"{above(2)}, {above(20)}; llama.cpp takes {alone:.0f} MB a side"
    return [("Memory above llama.cpp's, at `-c 8192` and 150,000 tokens", "under 512 MB, flat", figures)]


MEASURES: dict[str, Callable[[Path], list[Row]]] = {
    "loop": stock_loop,
    "decode": decode_share,
    "known": searching_share,
    "shrink": shrinking,
    "jobs": two_jobs,
    "memory": memory,
}


def measure(names: list[str]) -> int:
    heading("Measure", "Target", "Measured")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for cells in MEASURES[name](Path(folder)):
                row(cells)
    return 0
