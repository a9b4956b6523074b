"""The lines of llama.cpp that a default run executes, beside an older pplfuzz and llama.cpp's own test-llama-archs."""

import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .common import REPOSITORY, Word, heading, read, row
from .plants.prefix import OPTIONS
from .recall import MAX_FINDINGS

TITLES = {"current": "This pplfuzz", "release": "The older pplfuzz", "archs": "test-llama-archs"}
# Each instrumented library, and the folder that it is compiled from.
FOLDERS = {"llama": "src/", "ggml-cpu": "ggml/src/ggml-cpu/"}
FILES_SHOWN = 20

PROJECT = """\
cmake_minimum_required(VERSION 3.14)
project(coverage C CXX)
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_subdirectory(llama.cpp)

foreach(library llama ggml-cpu)
    target_sources(${library} PRIVATE ${PROJECT_SOURCE_DIR}/counters.c)
    target_compile_definitions(${library} PRIVATE COUNTED_LIBRARY="${library}")
    target_compile_options(${library} PRIVATE --coverage -fprofile-filter-files=/llama.cpp/ -fdata-sections)
    target_link_options(${library} PRIVATE --coverage -T${PROJECT_SOURCE_DIR}/counters.ld)
    set_property(TARGET ${library} APPEND PROPERTY LINK_DEPENDS ${PROJECT_SOURCE_DIR}/counters.ld)
endforeach()
target_compile_options(llama PRIVATE -O1)
target_compile_options(ggml-cpu PRIVATE -O3)
target_sources(ggml-cpu PRIVATE ${PROJECT_SOURCE_DIR}/turns.c)
target_link_options(ggml-cpu PRIVATE LINKER:--wrap=GOMP_parallel,--wrap=GOMP_barrier)

# The linker drops the functions that would need the rest of common/.
add_executable(test-llama-archs llama.cpp/tests/test-llama-archs.cpp
    llama.cpp/common/common.cpp llama.cpp/common/json.cpp llama.cpp/common/log.cpp)
target_include_directories(test-llama-archs PRIVATE llama.cpp/common llama.cpp/vendor)
target_compile_features(test-llama-archs PRIVATE cxx_std_17)
target_compile_options(test-llama-archs PRIVATE -O0 -ffunction-sections -fdata-sections)
target_link_options(test-llama-archs PRIVATE LINKER:--gc-sections)
target_link_libraries(test-llama-archs PRIVATE llama)
"""

# gcov writes its counters at a normal exit, which no worker makes. So they get pages of their own, and those are mapped
# from a file, which is up to date however the process ends.
LAYOUT = """\
SECTIONS {
    .counters : ALIGN(4096) {
        HIDDEN(counters_start = .);
        *(.bss.__gcov0.*)
        . = ALIGN(4096);
        HIDDEN(counters_end = .);
    }
} INSERT BEFORE .bss;
"""
COUNTERS = """\
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

extern char counters_start[], counters_end[];

/* Counts on in the first file that no living process holds. Runs before the library's own constructors. */
__attribute__((constructor(101))) static void map_counters(void) {
    const char *folder = getenv("PPLFUZZ_COUNTERS");
    if (!folder) return;
    size_t size = counters_end - counters_start;
    char path[PATH_MAX];
    for (int number = 0;; number++) {
        snprintf(path, sizeof path, "%s/" COUNTED_LIBRARY ".%d", folder, number);
        int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (file < 0) break;
        if (flock(file, LOCK_EX | LOCK_NB) == 0) {
            if (ftruncate(file, size) != 0) break;
            void *mapped = mmap(counters_start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
            if (mapped == MAP_FAILED) break;
            return;
        }
        if (errno != EWOULDBLOCK) break;
        close(file);
    }
    perror(path);
    abort();
}
"""
# gcov counts some branches and gets the others by subtraction, so an increment that is lost in a race shows as a line
# that never ran. Atomic counters would slow every kernel's inner loop, so a graph's threads take turns instead.
TURNS = """\
#include <pthread.h>

void __real_GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
void __real_GOMP_barrier(void);

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

struct task {
    void (*function)(void *);
    void *data;
};

static void in_turn(void *argument) {
    struct task *task = argument;
    pthread_mutex_lock(&turn);
    task->function(task->data);
    pthread_mutex_unlock(&turn);
}

void __wrap_GOMP_parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags) {
    __real_GOMP_parallel(in_turn, &(struct task){function, data}, threads, flags);
}

void __wrap_GOMP_barrier(void) {
    pthread_mutex_unlock(&turn);
    __real_GOMP_barrier();
    pthread_mutex_lock(&turn);
}
"""

# For each file, the numbers of some of its lines.
Lines = dict[str, set[int]]


@dataclass(frozen=True)
class Run:
    work: str
    seconds: float
    executed: Lines
    executable: Lines


def cmake(log: Path, *words: Word) -> None:
    environment = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 1)} | dict(os.environ)
    with log.open("w") as output:
        ended = subprocess.run(["cmake", *map(str, words)], stdout=output, stderr=output, env=environment, check=False)
    if ended.returncode:
        raise SystemExit(f"{log.read_text()[-4000:]}\ncould not compile llama.cpp; the whole log is {log}")


def compiled() -> Path:
    """The folder that holds source/, build/ and prefix/."""
    home = Path(os.environ["PPLFUZZ_TEST_CACHE"], "coverage").resolve()
    source, log = home / "source", home / "cmake.log"
    source.mkdir(parents=True, exist_ok=True)
    print(f"bringing {home / 'prefix'} up to date, which takes minutes the first time", file=sys.stderr)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if subprocess.run([REPOSITORY / "scripts/fetch-source", source], check=False).returncode:
            raise SystemExit("could not fetch llama.cpp's source")
        files = {"CMakeLists.txt": PROJECT, "counters.ld": LAYOUT, "counters.c": COUNTERS, "turns.c": TURNS}
        for name, text in files.items():
            if read(source / name) != text:
                (source / name).write_text(text)
        tools = ["-DCMAKE_C_COMPILER=gcc", "-DCMAKE_CXX_COMPILER=g++", "-DGGML_CCACHE=OFF"]
        cmake(log, "-S", source, "-B", home / "build", *OPTIONS, *tools)
        cmake(log, "--build", home / "build")
        cmake(log, "--install", home / "build", "--prefix", home / "prefix")
    return home


def counting(counters: Path, dumps: Path) -> dict[str, str]:
    """The environment in which the libraries count in one folder, and write .gcda files to another if they exit."""
    counters.mkdir()
    return dict(os.environ, PPLFUZZ_COUNTERS=str(counters), GCOV_PREFIX=str(dumps), GCOV_PREFIX_STRIP="0")


def fuzz(program: Path, home: Path, minutes: float, seed: int, environment: dict[str, str], folder: Path) -> str:
    words: list[Word] = [program.absolute(), "fuzz", "--a", home / "prefix", "--time", round(minutes * 60)]
    words += ["--seed", seed, "--max-findings", MAX_FINDINGS, "--json"]
    # With an empty cache, the result doesn't depend on what earlier runs have learnt from this build.
    environment = environment | {"PPLFUZZ_CACHE": str(folder / "cache")}
    command = list(map(str, words))
    ended = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment, check=False)
    if ended.returncode not in (0, 1):
        raise SystemExit(f"{ended.stderr[-3000:]}\nexit code {ended.returncode} from {command!r}")
    summary = json.loads(ended.stdout)
    return f"{summary['comparisons']} comparisons, {len(summary['findings'])} findings"


def test_archs(home: Path, seed: int, environment: dict[str, str], folder: Path) -> str:
    """Runs both of its checks, as llama.cpp's CI does."""
    environment = environment | {"OMP_WAIT_POLICY": "passive", "TMPDIR": str(folder)}
    summaries = []
    for words in [[], ["--kv-shift"]]:
        command = [str(home / "build/test-llama-archs"), "--seed", str(seed), *words]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        _, has_finished, summary = ended.stdout.rpartition("Summary: ")
        # A test that stopped half way would be too easy to beat.
        if not has_finished:
            output = ended.stdout[-1000:] + ended.stderr[-3000:]
            raise SystemExit(f"{output}\n{command!r} stopped early, with exit code {ended.returncode}")
        summaries.append(summary.strip())
    return "; with `--kv-shift`, ".join(summaries)


def dumped(home: Path, counters: Path, folder: Path) -> list[Path]:
    """Turns the counters of all of a run's processes into .gcda files, each with its .gcno file beside it."""
    sums, dumps = folder / "sums", folder / "dumps"
    environment = counting(sums, dumps)
    for library in FOLDERS:
        # A process that was killed as it started may have left an empty file.
        parts = [array("Q", content) for path in counters.glob(f"{library}.*") if (content := path.read_bytes())]
        if not parts:
            raise SystemExit(f"the run never loaded lib{library}.so of {home / 'prefix'}")
        (sums / f"{library}.0").write_bytes(array("Q", map(sum, zip(*parts, strict=True))))
    load = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(home / "prefix/lib/libllama.so")]
    subprocess.run(load, env=environment, check=True)
    paths = sorted(dumps.rglob("*.gcda"))
    for path in paths:
        path.with_suffix(".gcno").symlink_to("/" / path.relative_to(dumps).with_suffix(".gcno"))
    return paths


def lines(home: Path, dumps: list[Path]) -> tuple[Lines, Lines]:
    """Those executed, and those with code. A line of a header or a template counts once."""
    executed: Lines = defaultdict(set)
    executable: Lines = defaultdict(set)
    for dump in dumps:
        for file in json.loads(subprocess.check_output(["gcov", "--json-format", "--stdout", dump]))["files"]:
            name = os.path.relpath(file["file"], home / "source/llama.cpp")
            if name.startswith(tuple(FOLDERS.values())):
                executable[name] |= {line["line_number"] for line in file["lines"]}
                executed[name] |= {line["line_number"] for line in file["lines"] if line["count"] > 0}
    return executed, executable


def measured(program: Path | None, home: Path, minutes: float, seed: int) -> Run:
    """Of a pplfuzz, or else of test-llama-archs."""
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.monotonic()
        environment = counting(folder / "counters", folder / "unused")
        if program:
            work = fuzz(program, home, minutes, seed, environment, folder)
        else:
            work = test_archs(home, seed, environment, folder)
        return Run(work, time.monotonic() - start, *lines(home, dumped(home, folder / "counters", folder)))


def total(found: Lines, folder: str) -> int:
    return sum(len(numbers) for name, numbers in found.items() if name.startswith(folder))


def report(runs: dict[str, Run]) -> None:
    first, titles = next(iter(runs.values())), [TITLES[part] for part in runs]
    sizes = {folder: total(first.executable, folder) for folder in FOLDERS.values()}
    heading("Run", "Work", "Seconds", *(f"`{folder}`, of {size} lines" for folder, size in sizes.items()))
    for part, run in runs.items():
        counts = [(total(run.executed, folder), size) for folder, size in sizes.items()]
        row(
            [TITLES[part], run.work, f"{run.seconds:.0f}", *(f"{count} ({count / size:.1%})" for count, size in counts)]
        )
    missed = {name: numbers - first.executed[name] for name, numbers in first.executable.items()}
    for folder in sizes:
        heading(f"File in `{folder}`", "Lines", *titles, f"Missed by {titles[0].lower()}")
        names = sorted(
            (name for name in missed if name.startswith(folder)), key=lambda name: (-len(missed[name]), name)
        )
        for name in names[:FILES_SHOWN]:
            executed = [len(run.executed[name]) for run in runs.values()]
            row([f"`{name.removeprefix(folder)}`", len(first.executable[name]), *executed, len(missed[name])])


def measure(minutes: float, seed: int, release: Path | None, only: list[str] | None) -> int:
    programs = {"current": Path(os.environ["PPLFUZZ"]), "release": release, "archs": None}
    parts = [part for part in TITLES if (part in only if only else part != "release" or release)]
    if "release" in parts and not release:
        raise SystemExit("--only release needs --release")
    for part in parts:
        if (program := programs[part]) and not (program.is_file() and os.access(program, os.X_OK)):
            raise SystemExit(f"{program} is not a program")
    if not 1 <= minutes * 60 < float("inf"):
        raise SystemExit("--minutes must come to a second or more")
    home = compiled()
    runs = {}
    for part in parts:
        print(f"running: {TITLES[part]}", file=sys.stderr)
        runs[part] = measured(programs[part], home, minutes, seed)
    report(runs)
    if "current" not in runs or "archs" not in runs:
        return 0
    ours, theirs = runs["current"].executed, runs["archs"].executed
    return int(any(total(ours, folder) <= total(theirs, folder) for folder in FOLDERS.values()))
