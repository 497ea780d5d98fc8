"""The nodes' rails, held against each other and against the site's policy."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from rdma_launch.channel import Message
from rdma_launch.preflight.fault import Fault, of_nodes

_AGAINST_POLICY = ("hca-missing", "hca-wrong-link-layer", "port-down", "port-no-subnet-manager", "port-slow")
_CAUSE = "link-down"


def compare_rails(offers: Mapping[str, Message]) -> Fault | None:
    """A rail that is missing or slow. The job could still use RDMA, at the pace of that node."""
    fullest = max(offers.values(), key=lambda offer: (offer["usable_ports"], len(offer["rails"])))
    rates = [sorted(filter(None, offer["rails"].values()), reverse=True) for offer in offers.values()]
    best_rates = [max(column) for column in itertools.zip_longest(*rates, fillvalue=0)]
    faults: dict[str, Fault] = {}
    for node, offer in offers.items():
        for message, fix in itertools.chain(_policy(offer), _missing(offer, fullest), _slow(offer, best_rates)):
            faults.setdefault(node, Fault(_CAUSE, message, fix))
    return of_nodes(faults, len(offers)) if faults else None


def _policy(offer: Message) -> Iterator[tuple[str, str]]:
    for finding in offer["findings"]:
        if finding["severity"] == "error" and finding["id"] in _AGAINST_POLICY:
            yield finding["message"].rstrip("."), finding["fix"]


def _missing(offer: Message, fullest: Message) -> Iterator[tuple[str, str]]:
    # Jobs on part of a node get the rails beside their GPUs, so fewer rails alone show no fault.
    if len(offer["rails"]) < len(fullest["rails"]) and offer["usable_ports"] < fullest["usable_ports"]:
        lacking = [rail for rail in fullest["rails"] if rail not in offer["rails"]]
        which = f" (it lacks {', '.join(lacking)})" if set(offer["rails"]) <= set(fullest["rails"]) else ""
        message = f"has {len(offer['rails'])} working rail(s) where others have {len(fullest['rails'])}{which}"
        yield message, "Check that card, its cable and its switch port; `rdma-launch probe` there shows more."


def _slow(offer: Message, best_rates: list[float]) -> Iterator[tuple[str, str]]:
    rated = sorted(((rate, rail) for rail, rate in offer["rails"].items() if rate), reverse=True)
    for (rate, rail), best in zip(rated, best_rates):
        if rate < best:
            yield f"{rail}: link is {rate:g} Gb/s where others have {best:g}", "Check the cable and the switch port."
