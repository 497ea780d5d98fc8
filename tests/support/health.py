"""Nodes for the health check: sysfs trees, a clock that the test moves, and a controller in memory."""

import copy
import threading
from dataclasses import replace

from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.health import health_settings
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.variables import read_settings

from rdma_launch.host import system
from rdma_launch.host.health import drains
from rdma_launch.host.health.examination import Settings
from rdma_launch.host.health.main import check
from rdma_launch.host.health.note import Note
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.nodes import Node
from support.sysfs import Tree


def stored_settings(node, **variables):
    """What the role would store for these inventory variables."""
    return health_settings(read_settings(variables)[0], node)


class Controller:
    def __init__(self, monkeypatch, names):
        self.nodes = {name: Node(name, flags=frozenset({"idle"})) for name in names}
        self.calls, self.down, self.before_call = [], False, lambda: None
        monkeypatch.setattr(drains, "read_nodes", self.read)
        monkeypatch.setattr(drains, "update_node", self.update)

    def _call(self, what):
        self.before_call()
        self.calls.append(what)
        if self.down:
            raise SlurmError.of("Unable to contact slurm controller")

    def read(self, name=None):
        self._call("read one" if name else "read all")
        return [copy.copy(node) for node in self.nodes.values() if name in (None, node.name)]

    def update(self, name, **fields):
        self._call("update")
        self.set(name, **fields)

    def set(self, name, State=None, Reason=None, Comment=None, AvailableFeatures=None, ActiveFeatures=None):
        node = self.nodes[name]
        if State:
            node.flags = node.flags - {"drain"} if State in ("UNDRAIN", "RESUME") else node.flags | {State.lower()}
            node.reason = Reason or ""
        node.comment = node.comment if Comment is None else Comment
        node.features = tuple(AvailableFeatures.split(",")) if AvailableFeatures else node.features

    @property
    def drained(self):
        return [name for name, node in self.nodes.items() if "drain" in node.flags]


class OwnFolder(threading.local):
    """Stands for a folder of the node whose check this thread runs."""

    path = None

    def __truediv__(self, name):
        return self.path / name


class Host:
    def __init__(self, folder, name, controller, **variables):
        self.tree, self.name, self.controller, self.now = Tree(folder / name), name, controller, 1000.0
        self.settings = Settings(**stored_settings(name, **variables))
        (self.tree.root / "run").mkdir()
        for card in ("mlx5_0", "mlx5_1"):
            self.tree.hca(card)
        self.tree.site(fabric="infiniband", hcas=["mlx5_0", "mlx5_1"])

    def configure(self, **changes):
        self.settings = replace(self.settings, **changes)

    def enter(self):
        system.STATE.path, system.RUN.path = self.tree.root / "state", self.tree.root / "run"

    def check(self, times=1, every=30):
        self.enter()
        for _ in range(times):
            self.now += every
            result = check(self.settings, self.name, self.tree.root, self.now)
        return result

    def link(self, up, card="mlx5_1"):
        self.tree.hca(card, state="4: ACTIVE" if up else "1: DOWN")

    def count(self, name, value):
        self.tree.write(f"sys/class/infiniband/mlx5_1/ports/1/counters/{name}", value)

    def reboot(self):
        (self.tree.root / "run/rdma-launch-health.json").unlink()
        self.now = 5.0

    @property
    def node(self):
        return self.controller.nodes[self.name]

    @property
    def drained(self):
        return self.name in self.controller.drained

    @property
    def level(self):
        return Note.find(self.node.comment).level


def make_hosts(folder, monkeypatch, count, **variables):
    """Each has been checked once, and is well."""
    monkeypatch.setattr(system, "STATE", OwnFolder())
    monkeypatch.setattr(system, "RUN", OwnFolder())
    monkeypatch.setattr(system.os, "fsync", lambda _: None)
    controller = Controller(monkeypatch, [f"n{number:02}" for number in range(1, count + 1)])
    hosts = [Host(folder, name, controller, **variables) for name in controller.nodes]
    for host in hosts:
        host.check()
    return hosts
