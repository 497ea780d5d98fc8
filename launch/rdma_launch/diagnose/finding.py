"""One answer of a diagnosis."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rdma_launch.util.secrets import Redactor


@dataclass(frozen=True)
class Finding:
    cause: str
    # The one host of several that is at fault.
    node: str | None
    evidence: list[str]
    fix: str
    summary: str
    blame: str | None = None
    # False for what only slows a job.
    fatal: bool = True
    # Where it showed, by name or else by address.
    hosts: list[str] = field(default_factory=list)
    # For each line of evidence, its file and line.
    places: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def redacted(self, redactor: Redactor) -> Finding:
        evidence = list(map(redactor.text, self.evidence))
        return replace(self, evidence=evidence, summary=redactor.text(self.summary), fix=redactor.text(self.fix))

    def lines(self) -> list[str]:
        """Return the finding as lines for a terminal."""
        evidence = [f"  {place}: {line}" for place, line in zip(self.places, self.evidence)]
        where = f" on {self.node}" if self.node else ""
        return [f"{self.cause}{where}: {self.summary}", *evidence, f"  fix: {self.fix}"]
