"""One unaided search, stopped at the first finding that is the bug in hand."""

import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .common import Json, Word, pplfuzz, result, start

# A hit in the last moments is saved only once it is confirmed.
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Bug:
    name: str
    # One build, or two that are compared.
    bad: list[Path]
    fixed: list[Path]
    # Builds hold other bugs too. This gets a finding's `finding.json`, shrunk or not.
    has_trigger: Callable[[Json], bool]
    # What must be printed of the finding once it is shrunk.
    words: list[str]
    expect: str = "close"
    # Whether the search gets the fixed build as its `--base`.
    has_base: bool = False
    # Whether a hit must show again on the bad build. A flaky bug of both builds can pass on the fixed one by luck.
    must_recur: bool = False
    # Regular expressions that the title of the finished finding must match.
    title: list[str] = field(default_factory=list)
    # The longest route that it may have then.
    most_steps: int | None = None

    def sides(self) -> list[Word]:
        if len(self.bad) == 1:
            return ["--a", self.bad[0], "--base", self.fixed[0]] if self.has_base else ["--a", self.bad[0]]
        return ["--a", self.bad[0], "--b", self.bad[1], "--expect", self.expect]

    def is_shown_by(self, folder: Path) -> bool:
        stored = json.loads((folder / "finding.json").read_text())
        if not self.has_trigger(stored) or replay(folder, self.fixed) != 0:
            return False
        return not self.must_recur or replay(folder, self.bad + self.fixed if self.has_base else self.bad) == 1


def on(folder: Path, builds: list[Path]) -> list[Word]:
    """A search of two builds also makes findings of one alone, and then only the first is meant."""
    is_of_two = json.loads((folder / "finding.json").read_text())["two_builds"]
    return ["--build-a", builds[0], "--build-b", builds[-1 if is_of_two else 0]]


def replay(folder: Path, builds: list[Path]) -> int:
    process = start("replay", folder, *on(folder, builds))
    process.communicate()
    return process.returncode


def copy_new_findings(out: Path, copies: Path) -> list[Path]:
    """The search replaces a finding's folder as it shrinks it."""
    new = []
    for folder in [path.parent for path in out.glob("[a-z]*/finding.json")]:
        try:
            new.append(shutil.copytree(folder, copies / folder.name))
        except FileExistsError:
            continue
        except OSError:
            shutil.rmtree(copies / folder.name, ignore_errors=True)
    return new


def search(bug: Bug, seed: int, limit: int, options: list[Word], work: Path) -> Path | None:
    out, end = work / "out", time.monotonic() + limit + GRACE_SECONDS
    fuzzer = start("fuzz", *bug.sides(), *options, "--time", limit, "--seed", seed, "--out", out, "--json", folder=work)
    found, is_running = None, True
    while is_running and not found:
        time.sleep(0.1)
        is_running = fuzzer.poll() is None and time.monotonic() < end
        found = next(filter(bug.is_shown_by, copy_new_findings(out, work / "copies")), None)
    fuzzer.send_signal(signal.SIGINT)
    result(fuzzer)
    return found


def shrinks_to_the_bug(bug: Bug, folder: Path, work: Path) -> bool:
    shrinker = start("shrink", folder, *on(folder, bug.bad), "--out", work / "shrunk", log=subprocess.STDOUT)
    printed, _ = shrinker.communicate()
    print(printed, file=sys.stderr)
    shrunk = [path.parent for path in (work / "shrunk").glob("*/finding.json")]
    return all(word in printed for word in bug.words) and any(map(bug.is_shown_by, shrunk))


def steps(folder: Path) -> int:
    """No route with a name has more than five."""
    route = json.loads((folder / "finding.json").read_text())["minimal"]["case"]["b"]["route"]
    return 1 if route == "plain" else len(route["steps"]) if "steps" in route else 5


def is_finished_well(bug: Bug, folder: Path, work: Path) -> bool:
    findings = pplfuzz("shrink", folder, *on(folder, bug.bad), "--out", work / "titled", "--json")["findings"]
    shrunk = [(finding.get("title", ""), Path(finding["path"])) for finding in findings]
    sys.stderr.write(f"{bug.name} is titled {[f'{title} ({steps(path)} steps at most)' for title, path in shrunk]}\n")
    return any(
        all(re.search(pattern, title) for pattern in bug.title)
        and (bug.most_steps is None or (steps(path) <= bug.most_steps and bug.is_shown_by(path)))
        for title, path in shrunk
    )


def hunt(bug: Bug, seed: int, limit: int, options: list[Word], shrink: bool) -> float | None:
    """Seconds to the hit. With `shrink`, a hit counts only if its smallest case is still the bug."""
    with tempfile.TemporaryDirectory() as work:
        found = search(bug, seed, limit, options, Path(work))
        seconds: float = json.loads((found / "finding.json").read_text())["origin"]["seconds"] if found else limit + 1
        counts = found and seconds <= limit and (not shrink or shrinks_to_the_bug(bug, found, Path(work)))
        counts = found and counts and (not (bug.title or bug.most_steps) or is_finished_well(bug, found, Path(work)))
    outcome = f"{seconds:.1f} s" if counts else "missed" if seconds > limit else "shrank to something else"
    # One write, since hunts may end together.
    sys.stderr.write(" ".join(map(str, [bug.name, *options, f"seed {seed}: {outcome}\n"])))
    return seconds if counts else None
