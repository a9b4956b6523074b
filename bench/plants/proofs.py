"""Cases made for a plant, which show that it is live and needs what its report says."""

import math
import os
import shlex
import signal
import subprocess
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ..common import pplfuzz
from .written import Written

PROBE = Path(__file__).with_name("probe")
# A probe's largest change, over its largest value. The faintest plant is 1%, and the builds round alike.
PLAIN_CHANGE = 0.005


class Change(Enum):
    NONE = "changes nothing"
    OTHER = "makes a faint difference, or one of another kind"
    PLAIN = "makes a plain difference"


@dataclass(frozen=True)
class Compare:
    """`pplfuzz compare` between the two builds. `model` is a family and its dimensions, as in "llama width=64"."""

    model: str
    flags: str
    weights: str = "f32"
    # Any other fault is likelier a mistake in the plant.
    verdict: str = "wrong"

    def change(self, on: Path, off: Path, work: Path) -> Change:
        text = work / "text.txt"
        text.write_text(" ".join(str(number**3) for number in range(1000)))
        sides = ["--a", shlex.quote(str(on)), "--b", shlex.quote(str(off)), "--expect", "close"]
        model = generated(self.model, self.weights, work)
        compared = pplfuzz("compare", "-m", model, "-f", text, *sides, "--json", "--", "-t", 2, *self.flags.split())
        if compared["b"]["failure"] or compared["b"]["non_finite"]:
            raise SystemExit(f"{self} fails with no plant on")
        return {"identical": Change.NONE, self.verdict: Change.PLAIN}.get(compared["verdict"], Change.OTHER)


@dataclass(frozen=True)
class Probe:
    """A command of probe/main.c, for what `compare` can't express. The file of `model`, if any, is its last word."""

    words: str
    model: str | Written = ""
    # The name of the signal that the plant should kill it with.
    death: str = ""

    def change(self, on: Path, off: Path, work: Path) -> Change:
        command = [str(compiled_probe(off, work)), *shlex.split(self.words)]
        if isinstance(self.model, Written):
            (work / "written.gguf").write_bytes(self.model.content())
            command.append(str(work / "written.gguf"))
        elif self.model:
            command.append(str(generated(self.model, "f32", work)))
        clean = printed_values(run(command, off))
        if not clean or not all(map(math.isfinite, clean)):
            raise SystemExit(f"{self} fails with no plant on")
        if (ran := run(command, on)).returncode < 0:
            return Change.PLAIN if signal.Signals(-ran.returncode).name == self.death else Change.OTHER
        if (planted := printed_values(ran)) == clean:
            return Change.NONE
        limit = PLAIN_CHANGE * max(map(abs, clean))
        is_faint = len(planted) == len(clean) and all(
            abs(ours - theirs) <= limit for ours, theirs in zip(planted, clean, strict=True)
        )
        return Change.OTHER if is_faint or self.death else Change.PLAIN


Case = Compare | Probe


def generated(model: str, weights: str, work: Path) -> Path:
    family, *dimensions = model.split()
    path = work / f"{model} {weights}.gguf".replace(" ", "-")
    if not path.exists():
        settings = [word for dimension in dimensions for word in ("--set", dimension)]
        pplfuzz("model", "new", family, "--type", weights, *settings, "-o", path, "--json")
    return path


def compiled_probe(prefix: Path, work: Path) -> Path:
    program = work / "probe"
    if not program.exists():
        libraries = [f"-L{prefix / 'lib'}", "-lllama", "-lggml", "-lggml-cpu", "-lggml-base"]
        subprocess.run(["cc", *PROBE.glob("*.c"), f"-I{prefix / 'include'}", *libraries, "-o", program], check=True)
    return program


def run(command: list[str], prefix: Path) -> subprocess.CompletedProcess[str]:
    settings = {"LD_LIBRARY_PATH": str(prefix / "lib"), "OMP_WAIT_POLICY": "passive", "GGML_NO_BACKTRACE": "1"}
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)


def printed_values(ran: subprocess.CompletedProcess[str]) -> list[float]:
    if ran.returncode:
        raise SystemExit(f"{ran.stderr}exit code {ran.returncode} from {shlex.join(ran.args)}")
    return [float(word) for word in ran.stdout.split()]
