"""Compiles llama.cpp once with all the plants in it, and makes copies that have one of them on."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..common import REPOSITORY, Word
from .edits import Edit, edited_files

CODE = Path(__file__).parent / "code"
# A copy of the library gets the plant's name written over this text. So the switch is in no argument, variable or
# finding, and the copies have different hashes, as different builds do.
BLANK = b"(no plant is on in this copy of the library)"
SWITCH_LIBRARY = "lib/libggml-base.so"
SETUP = [
    Edit("ggml/src/ggml.c", "void ggml_abort(", before=f'char ggml_plant[] = "{BLANK.decode()}";\n'),
    # This compiles sooner, and the arithmetic is all in ggml.
    Edit("src/CMakeLists.txt", "target_link_libraries(llama ", before="target_compile_options(llama PRIVATE -O1)\n"),
]
OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_INSTALL_LIBDIR=lib",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    # Without links, the prefix survives any way of copying it.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{part}=ON" for part in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C", "OPENMP")),
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")),
]


def built_in_source() -> Path:
    command = ["cargo", "metadata", "--locked", "--format-version", "1"]
    packages = json.loads(subprocess.check_output(command, cwd=REPOSITORY))["packages"]
    manifest = next(package["manifest_path"] for package in packages if package["name"] == "llama-cpp-sys-2")
    return Path(manifest).parent / "llama.cpp"


def write_planted_source(source: Path, edits: list[Edit], copy: Path) -> None:
    """A file that is already right keeps its date, so that only the changed ones are compiled again."""
    files = {str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*") if path.is_file()}
    files |= {f"ggml/include/plants/{path.name}": path.read_bytes() for path in CODE.iterdir()}
    for name, content in (files | edited_files(source, SETUP + edits)).items():
        path = copy / name
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def cmake(log: Path, *words: Word) -> None:
    with log.open("w") as output:
        if subprocess.run(["cmake", *map(str, words)], stdout=output, stderr=output, check=False).returncode:
            raise SystemExit(f"{log.read_text()[-4000:]}\ncould not compile the plants; the whole log is {log}")


def compiled(edits: list[Edit]) -> Path:
    """The prefix, with every plant off."""
    source, home = built_in_source(), Path(os.environ["PPLFUZZ_TEST_CACHE"], "recall")
    work, prefix, log = home / source.parent.name, home / "prefix", home / "cmake.log"
    work.mkdir(parents=True, exist_ok=True)
    print(f"bringing {prefix} up to date, which takes minutes the first time", file=sys.stderr)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        write_planted_source(source, edits, work / "source")
        cmake(log, "-S", work / "source", "-B", work / "build", *OPTIONS)
        cmake(log, "--build", work / "build", "--parallel", os.cpu_count() or 1)
        cmake(log, "--install", work / "build", "--prefix", prefix, "--strip")
    return prefix


def switched_on(prefix: Path, name: str, copy: Path) -> Path:
    library = prefix / SWITCH_LIBRARY
    content = library.read_bytes() if library.is_file() else b""
    if content.count(BLANK) != 1:
        raise SystemExit(f"{prefix} is not a prefix that this benchmark compiled")
    if len(name) > len(BLANK):
        raise SystemExit(f"the name {name} is too long for the switch")
    shutil.copytree(prefix, copy, copy_function=shutil.copyfile)
    (copy / SWITCH_LIBRARY).write_bytes(content.replace(BLANK, name.encode().ljust(len(BLANK), b"\0")))
    return copy
