"""What reading a script has found, with gaps where only a running script would know the text."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from rdma_launch.findings import Finding
from rdma_launch.util.secrets import Redactor, find_secrets, is_secret
from rdma_launch.util.values import Place

# A gap is a mark within the text, so it passes through every expansion that the text does.
# No script holds a NUL. With the reason in hex, no split or change of case harms the mark.
_GAP = re.compile("\0([0-9])([0-9a-fA-F]*)\0")
COMPUTED, UNSET, ON_THE_NODE = "012"

UNRESOLVED, LEFT_OUT, ASSUMED = "unresolved", "left out", "assumed"
SHORTEST_SECRET = 6


def gap(kind: str, what: str) -> str:
    """Return the mark for unknown text. `what` is a variable's name, or for COMPUTED a description."""
    return f"\0{kind}{what.encode(errors='replace').hex()}\0"


def known(text: str) -> bool:
    """Return whether the text has no gap."""
    return "\0" not in text


def as_bash_sees(text: str) -> str:
    """Return the text with nothing in place of the variables that are not set."""
    return _GAP.sub(lambda found: "" if found[1] == UNSET else found[0], text)


def filled(text: str, filling: str) -> str:
    """Return the text with `filling` in each gap."""
    return _GAP.sub(filling, text)


def as_written(text: str) -> str:
    """Return the text with each gap shown as the script has it, as far as that is kept."""

    def written(found: re.Match[str]) -> str:
        what = bytes.fromhex(found[2]).decode()
        if found[1] != COMPUTED:
            return f"${{{what}}}"
        return what.strip("`") if what.startswith("`$") else "…"

    return _GAP.sub(written, text)


def differs_by_run(text: str) -> bool:
    """Return whether it holds the time, the job's id or a random part."""
    return bool(re.search(r"\$\((date|mktemp) |\$\{(SLURM_JOB_?ID|RANDOM)\}", as_written(text)))


def why_unknown(text: str) -> str:
    """Return the reason for the text's first gap, for a message."""
    found = _GAP.search(text)
    if not found:
        return "it is made from something that is not known here"
    what = bytes.fromhex(found[2]).decode()
    if found[1] == UNSET:
        return f"${what} is not given" if what.isdigit() else f"${what} is not set"
    return f"${what} is known only when the job runs" if found[1] == ON_THE_NODE else f"{what} is not run"


def as_shell_word(text: str) -> str | None:
    """Return the text quoted for `setup`, or None unless its gaps are all variables, which `setup` can fill."""
    pieces = _GAP.split(text)
    names = [bytes.fromhex(it).decode() for it in pieces[2::3]]
    if COMPUTED in pieces[1::3] or not all(name.isidentifier() for name in names):
        return None
    plain = [text and shlex.quote(text) for text in pieces[::3]]
    return plain[0] + "".join(f'"${{{name}}}"{after}' for name, after in zip(names, plain[1:], strict=True)) or "''"


@dataclass(frozen=True)
class Program:
    """Holds a command that is not the shell's own, with the exports and the folder that it would have."""

    place: Place
    words: list[str]
    env: dict[str, tuple[str, Place]]
    folder: Path

    def whole(self, path: str) -> str:
        """Return a path as an absolute one, unless it is a URL or is yet to be expanded."""
        return os.path.normpath(self.folder / path) if known(path) and not re.match(r"~|.*(://|\$\{)", path) else path


@dataclass
class ScriptFacts:
    """Collects what one reading of a script finds."""

    programs: list[Program] = field(default_factory=list)
    setup: list[tuple[str, Place]] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    # The variables that came from the shell in which `init` runs.
    inherited: list[str] = field(default_factory=list)
    # Where each `KEY=` was last written, in the script or in one that it calls.
    _places: dict[str, Place] = field(default_factory=dict)
    # Each secret that has been seen, with its name.
    secrets: dict[str, str] = field(default_factory=dict)
    # What may change the training, was not understood, and belongs to no key of the job.
    unresolved: list[tuple[Place, str]] = field(default_factory=list)
    # Each choice that only a running script could make, with its number of ways. The first way is taken, but for
    # the one choice that `other_way` names.
    guesses: dict[Place, int] = field(default_factory=dict)
    other_way: tuple[Place, int] | None = None

    def guess(self, place: Place, ways: int = 2) -> int:
        """Note a choice that only a running script could make, and return the way to take in this reading."""
        self.guesses[place] = max(ways, self.guesses.get(place, 0))
        return self.other_way[1] % ways if self.other_way and self.other_way[0] == place else 0

    def give_up(self, place: Place, message: str, fix: str = "") -> None:
        """Note something that may change the training, so that the job is refused until the user resolves it."""
        self.unresolved.append((place, filled(message, "…")))
        self.notes.append(place.problem(filled(message, "…"), fix, UNRESOLVED))

    def leave(self, place: Place, message: str, fix: str = "") -> None:
        """Note something that the job goes without."""
        self.notes.append(place.problem(filled(message, "…"), fix, LEFT_OUT))

    def assume(self, place: Place, message: str, fix: str = "") -> None:
        """Note an assumption that the user should check."""
        self.notes.append(place.problem(filled(message, "…"), fix, ASSUMED))

    def index(self, script: str, file: str) -> None:
        """Remember the line of each `KEY=` in a script."""
        for number, line in enumerate(script.split("\n"), 1):
            for key in re.findall(r"(?<![\w.+~])[+~]*\w+\.[\w.@/-]+(?==)", line.partition("#")[0]):
                self._places[key] = Place(file, number)

    def place_of(self, key: str, otherwise: Place) -> Place:
        """Return where a key of VERL's was last written."""
        return self._places.get(key, otherwise)

    def watch(self, name: str, value: str) -> None:
        """Remember a secret, so that it is known again under whatever name it turns up."""
        if known(value) and is_secret(name, value) and len(value) >= SHORTEST_SECRET:
            self.secrets[value] = name

    def is_secret(self, name: str, value: str) -> bool:
        """Return whether the value holds a secret. Where it is empty or has gaps, its name decides."""
        text = filled(value, "unknown") or "unknown"
        return bool(find_secrets(text, name)) or any(secret in value for secret in self.secrets)

    def without_secrets(self, text: str) -> str:
        """Return the text with `…` for each secret that has been seen."""
        return Redactor(self.secrets, "…").text(text)
