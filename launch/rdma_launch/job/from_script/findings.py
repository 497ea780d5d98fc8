"""What reading a script has found, and what it had to leave or to guess."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from rdma_launch.errors import Problem
from rdma_launch.job.from_script.gaps import filled, known
from rdma_launch.job.source import Place
from rdma_launch.secrecy import Redactor, find_secrets, is_secret

UNRESOLVED, LEFT_OUT, ASSUMED = "unresolved", "left out", "assumed"
SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Program:
    """A command that is not the shell's own, with the exports and the folder that it would have."""

    place: Place
    words: list[str]
    env: dict[str, tuple[str, Place]]
    folder: Path

    def whole(self, path: str) -> str:
        return os.path.normpath(self.folder / path) if known(path) and not re.match(r"~|.*(://|\$\{)", path) else path


@dataclass
class Findings:
    programs: list[Program] = field(default_factory=list)
    setup: list[tuple[str, Place]] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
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
        self.guesses[place] = max(ways, self.guesses.get(place, 0))
        return self.other_way[1] % ways if self.other_way and self.other_way[0] == place else 0

    def give_up(self, place: Place, message: str, fix: str = "") -> None:
        self.unresolved.append((place, filled(message, "…")))
        self.notes.append(place.problem(filled(message, "…"), fix, UNRESOLVED))

    def leave(self, place: Place, message: str, fix: str = "") -> None:
        self.notes.append(place.problem(filled(message, "…"), fix, LEFT_OUT))

    def assume(self, place: Place, message: str, fix: str = "") -> None:
        self.notes.append(place.problem(filled(message, "…"), fix, ASSUMED))

    def index(self, script: str, file: str) -> None:
        for number, line in enumerate(script.split("\n"), 1):
            for key in re.findall(r"(?<![\w.+~])[+~]*\w+\.[\w.@/-]+(?==)", line.partition("#")[0]):
                self._places[key] = Place(file, number)

    def place_of(self, key: str, otherwise: Place) -> Place:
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
        return Redactor(self.secrets, "…").text(text)
