"""Acts on a verdict in Slurm: posts it in the node's comment, drains under the cap, and undoes only its own drain."""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import dataclass

from rdma_launch.errors import LaunchError
from rdma_launch.host.health import note
from rdma_launch.host.health.examination import Settings, Verdict
from rdma_launch.host.health.note import Note, one_line, with_note
from rdma_launch.host.system import load_state, save_state
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.nodes import Node, read_nodes, update_node

REASON = "rdma-launch health: "
# The reason that we gave, to the letter. It outlasts a reboot, as the drain does.
_OUR_DRAIN = "health-drain"
_ADDED_BY_SLURM = re.compile(r"( : (reboot [a-z ]+|Not responding|Node unexpectedly rebooted))*", re.IGNORECASE)
_NOT_OURS_TO_UNDO = {"down", "fail", "invalid_reg", "reboot_requested", "reboot_issued"}
_HELD_BACK = "not drained, because of the cap: "
# However many nodes wait for a place, together they ask for the whole list only about five times a second.
_PAUSE_PER_WAITING_NODE_S = 0.2


@dataclass
class Contact:
    """Remembers what passed between this node and the controller. Times are the monotonic clock's."""

    # The verdict that was last posted, and when. Nodes store these names.
    told: str = ""
    told_at: float = 0
    closed: bool = False
    next_try: float = 0


class Drains:
    """Drains and resumes one node in Slurm, as its verdicts require."""

    def __init__(self, settings: Settings, name: str, contact: Contact, now: float) -> None:
        self._settings, self._name, self._contact, self._now = settings, name, contact, now
        self.action: str | None = None

    def needs_slurm(self, verdict: Verdict) -> bool:
        """Say whether this verdict needs the controller. A healthy node leaves it alone."""
        contact = self._contact
        due = f"{verdict.level}: {verdict.text}" != contact.told or self._now - contact.told_at >= note.REFRESH_S
        return due or verdict.level == note.FAULTY or bool(load_state(_OUR_DRAIN))

    def own_node(self) -> Node:
        """Ask the controller for this node's state."""
        return self._among(read_nodes(self._name))

    def reopened(self, node: Node) -> bool:
        """Say whether someone else has put the node back in service since we last looked."""
        was_closed, self._contact.closed = self._contact.closed, node.closed
        return was_closed and not node.closed

    def settle(self, node: Node, verdict: Verdict) -> None:
        """Drain the node, resume it or only post the verdict."""
        ours = self._is_ours(node)
        if ours and verdict.recovered and _NOT_OURS_TO_UNDO.isdisjoint(node.flags):
            self._undrain(node, Note(verdict.level, verdict.text, time.time()))
        elif ours and verdict.level == note.OK:
            self._post(node, note.RECOVERING, verdict.text)
        elif verdict.level == note.FAULTY and not node.closed:
            self._drain_under_the_cap(node, verdict.text)
        else:
            self._post(node, verdict.level, verdict.text)
        self._contact.told, self._contact.told_at = f"{verdict.level}: {verdict.text}", self._now

    def release(self) -> None:
        """Undo our drain and remove our note, which leaves nothing of ours in Slurm."""
        for node in read_nodes(self._name):
            if self._is_ours(node):
                self._undrain(node, None)
            elif Note.find(node.comment):
                update_node(node.name, Comment=with_note(node.comment, None))

    def name_fabric(self, node: Node, fabric: str | None) -> None:
        """Add the fabric to the node's features, for a site's own slurm.conf. A plug-in may refuse, to no harm."""
        if fabric and fabric not in node.features:
            with contextlib.suppress(SlurmError):
                available, active = (",".join([*it, fabric]) for it in (node.features, node.active_features))
                update_node(node.name, AvailableFeatures=available, ActiveFeatures=active)

    def _drain_under_the_cap(self, node: Node, text: str) -> None:
        """Drain the node if the cap has room for it.

        Slurm has no test-and-set. So claim first and count after: the last to claim sees all the others.
        That alone could leave nobody drained. So only the first of the faulty nodes, by name, make a claim.
        """
        posted = Note.find(node.comment)
        if self._now < self._contact.next_try:
            self._post(node, note.FAULTY, _HELD_BACK + text)
            return
        if not posted or posted.level != note.FAULTY:
            self._post(node, note.FAULTY, text)
        nodes = read_nodes()
        node, waiting = self._among(nodes), _with_level(nodes, note.FAULTY, note.CLAIMING)
        if sum(name < self._name for name in waiting) < self._room(nodes):
            self._post(node, note.CLAIMING, text)
            nodes = read_nodes()
            # Once more, since a long list takes a while, and someone may just have drained this node.
            node = self.own_node()
            if not node.closed and len({self._name, *_with_level(nodes, note.CLAIMING)}) <= self._room(nodes):
                self._drain(node, text)
                return
        self._contact.next_try = self._now + len(waiting) * _PAUSE_PER_WAITING_NODE_S
        self._post(node, note.FAULTY, text if node.closed else _HELD_BACK + text)

    def _room(self, nodes: list[Node]) -> int:
        """Count the drains that the cap still allows among the nodes with this check. The last one stays in service."""
        checked = [node for node in nodes if node.name == self._name or Note.find(node.comment)]
        drained = sum(node.closed and node.reason.startswith(REASON) for node in nodes)
        return min(self._settings.cap(len(checked)) - drained, sum(node.in_service for node in checked) - 1)

    def _drain(self, node: Node, text: str) -> None:
        reason = REASON + one_line(text)
        # First, so that no drain is ever made that we would not know for ours.
        save_state(_OUR_DRAIN, {"reason": reason})
        comment = with_note(node.comment, Note(note.FAULTY, text, time.time()))
        update_node(node.name, State="DRAIN", Reason=reason, Comment=comment)
        self._contact.closed, self.action = True, "drained"

    def _undrain(self, node: Node, posted: Note | None) -> None:
        # RESUME would also lift a DOWN, or call off a reboot, that someone has just asked for.
        update_node(node.name, State="UNDRAIN", Comment=with_note(node.comment, posted))
        save_state(_OUR_DRAIN, {})
        self._contact.closed, self.action = False, "resumed"

    def _is_ours(self, node: Node) -> bool:
        """Say whether the node's drain is ours. Once someone has resumed it or changed its reason, it is theirs."""
        reason = load_state(_OUR_DRAIN).get("reason")
        if not reason:
            return False
        untouched = node.reason.startswith(reason) and _ADDED_BY_SLURM.fullmatch(node.reason, len(reason))
        if untouched and "drain" in node.flags:
            return True
        save_state(_OUR_DRAIN, {})
        return False

    def _post(self, node: Node, level: str, text: str) -> None:
        posted, now = Note.find(node.comment), time.time()
        same = posted and (posted.level, posted.text) == (level, one_line(text))
        if not (posted and same and now - posted.written < note.REFRESH_S / 2):
            node.comment = with_note(node.comment, Note(level, text, now))
            update_node(node.name, Comment=node.comment)

    def _among(self, nodes: list[Node]) -> Node:
        for node in nodes:
            if node.name == self._name:
                return node
        raise LaunchError.of(f"Slurm has no node {self._name} in any partition", "Set `rdma_node_name`.")


def _with_level(nodes: list[Node], *levels: str) -> list[str]:
    """Name the open nodes at these levels. A claim counts until it is stale, a mere wait until its node is silent."""
    now = time.time()
    notes = [(node, it) for node in nodes if (it := Note.find(node.comment)) and it.fresh(now) and not node.closed]
    return [node.name for node, it in notes if it.level in levels and (node.in_service or it.level == note.CLAIMING)]
