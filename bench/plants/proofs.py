"""Cases made for a plant, which show that it is live and needs what its report says."""

import math
import os
import shlex
import subprocess
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ..common import pplfuzz

PROBE = Path(__file__).with_name("probe.c")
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
    """A command of probe.c, for what `compare` can't express. The file of `model`, if any, is its last argument."""

    words: str
    model: str = ""

    def change(self, on: Path, off: Path, work: Path) -> Change:
        command = [str(compiled_probe(off, work)), *self.words.split()]
        command += [str(generated(self.model, "f32", work))] if self.model else []
        planted, clean = printed_values(command, on), printed_values(command, off)
        if not clean or not all(map(math.isfinite, clean)):
            raise SystemExit(f"{self} fails with no plant on")
        if planted == clean:
            return Change.NONE
        limit = PLAIN_CHANGE * max(map(abs, clean))
        is_faint = all(abs(ours - theirs) <= limit for ours, theirs in zip(planted, clean, strict=True))
        return Change.OTHER if is_faint else Change.PLAIN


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
        subprocess.run(["cc", PROBE, f"-I{prefix / 'include'}", *libraries, "-o", program], check=True)
    return program


def printed_values(command: list[str], prefix: Path) -> list[float]:
    environment = os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib"), "OMP_WAIT_POLICY": "passive"}
    ran = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if ran.returncode:
        raise SystemExit(f"exit code {ran.returncode} from {shlex.join(command)} on {prefix}")
    return [float(word) for word in ran.stdout.split()]
