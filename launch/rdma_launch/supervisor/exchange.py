"""The RDMA exchange between neighbours, as the supervisor leads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rdma_launch.channel import Message
from rdma_launch.preflight.fault import Fault, combined, of_nodes
from rdma_launch.preflight.ring import judge, links_of
from rdma_launch.supervisor.crew import Crew


class _Failed(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def lead_exchange(crew: Crew, await_answers: Callable[[str], None]) -> tuple[Fault | None, int]:
    """The fault, if any, and the number of links that were tried."""

    def answers(kind: str) -> dict[str, Message]:
        await_answers(kind)
        faults = {node: fault for node in crew.nodes if (fault := _fault_of(crew, node, kind))}
        if faults:
            raise _Failed(of_nodes(faults, len(crew.nodes)))
        return crew.heard[kind]

    try:
        opened = answers("opened")
        endpoints = {node: opened[node]["endpoints"] for node in crew.nodes}
        links = links_of({node: list(crew.heard["offer"][node]["rails"]) for node in crew.nodes})
        peers: dict[str, dict[str, dict[str, Any]]] = {node: {} for node in crew.nodes}
        for link in links:
            for end, other in (link, link[::-1]):
                peers[end.node].setdefault(end.rail, {})[end.side] = other.of(endpoints)
        for node in crew.nodes:
            crew.hub.send(node, "connect", peers=peers[node])
        answers("connected")
        crew.broadcast("exchange")
        reports = {node: answer["reports"] for node, answer in answers("exchanged").items()}
    except _Failed as failed:
        return failed.fault, 0
    return combined(judge(links, reports, crew.heard["offer"][crew.head]["fabric"])), len(links)


def _fault_of(crew: Crew, node: str, kind: str) -> Fault | None:
    answer = crew.heard[kind].get(node) or crew.heard["exchange-failed"].get(node)
    if answer is None:
        return Fault("link-down", "its RDMA driver does not answer", "Look for the card's errors in dmesg.")
    fault = answer.get("fault")
    return Fault(fault["cause"], fault["message"], fault["fix"]) if fault else None
