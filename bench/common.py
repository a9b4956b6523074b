"""Runs pplfuzz and watches processes."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Word = str | int | Path

REPOSITORY = Path(__file__).resolve().parent.parent


def build(number: int) -> Path:
    return Path(os.environ["PPLFUZZ_TEST_CACHE"], "builds", str(number))


def planted(fault: str, folder: Path) -> Path:
    """Build 9222 with one fault of tests/planted."""
    subprocess.run([REPOSITORY / "tests/planted/build", build(9222), fault, folder / fault], check=True)
    return folder / fault


def smollm2(weights: str) -> Path:
    return Path(os.environ["PPLFUZZ_TEST_CACHE"], "models", f"smollm2-{weights}.gguf")


def start(*words: Word, log: int = subprocess.DEVNULL, folder: Path | None = None) -> subprocess.Popen[str]:
    command = [os.path.abspath(os.environ["PPLFUZZ"]), *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, cwd=folder)


def result(process: subprocess.Popen[str]) -> Json:
    output, _ = process.communicate()
    if process.returncode not in (0, 1, 130):
        raise SystemExit(f"exit code {process.returncode} from {process.args!r}")
    parsed: Json = json.loads(output)
    return parsed


def pplfuzz(*words: Word) -> Json:
    """The words must include --json."""
    return result(start(*words))


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def heading(*titles: str) -> None:
    print()
    row(titles)
    print("|" + "---|" * len(titles))


def children(process: int) -> list[int]:
    found: list[int] = []
    for listing in Path(f"/proc/{process}/task").glob("*/children"):
        found += map(int, read(listing).split())
    return found


def megabytes(process: int, field: str) -> float:
    """VmRSS now or VmHWM at the peak; zero for a process that has ended."""
    lines = read(Path(f"/proc/{process}/status")).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
