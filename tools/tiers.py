"""Usage: python tools/tiers.py build/junit/TIER.xml...

Says where the time of `make test` went, what each tier ran, and what the skipped tests need.
"""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

_SLOWEST_SHOWN = 8


def times(reports: list[Path]) -> str:
    """Each tier's time and its slowest tests. A test's time includes the fixtures that it was the first to need."""
    lines = []
    for report in reports:
        with contextlib.suppress(OSError, ElementTree.ParseError):  # The summary names such a tier.
            tree = ElementTree.parse(report)
            lines.append(f"test-{report.stem}".ljust(13) + f"{sum(map(_seconds, tree.iter('testsuite'))) / 60:.1f} min")
            for case in sorted(tree.iter("testcase"), key=_seconds, reverse=True)[:_SLOWEST_SHOWN]:
                lines.append(f"{_seconds(case):>14.0f} s {case.get('classname')}::{case.get('name')}")
    return "\n".join(lines)


def _seconds(element: ElementTree.Element) -> float:
    return float(element.get("time", 0))


def summary(reports: list[Path]) -> str:
    return "\n".join(line for report in reports for line in _tier(report))


def _tier(report: Path) -> list[str]:
    title = f"test-{report.stem}".ljust(13)
    try:
        cases = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return [f"{title}DID NOT FINISH: see above"]
    outcomes = Counter(map(_outcome, cases))
    counts = ", ".join(f"{outcomes[it]} {it}" for it in ("FAILED", "passed", "skipped") if outcomes[it])
    reasons = Counter(it.get("message", "").strip() for case in cases for it in case.iter("skipped"))
    return [
        title + (counts if outcomes.keys() - {"skipped"} else f"not run ({counts or 'no test was selected'})"),
        *(f"{count:>16}: {reason}" for reason, count in reasons.most_common()),
    ]


def _outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "FAILED" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


if __name__ == "__main__":
    given = [Path(it) for it in sys.argv[1:]]
    print(f"\nWhere the time went:\n{times(given)}\n\nThe tiers, and why tests were skipped:\n{summary(given)}")
