"""The launcher on a cluster of the software verbs."""

import contextlib

from soft_verbs.cards import Card
from soft_verbs.cluster import soft_cluster, why_unavailable
from support.launcher import Launcher
from support.places import unavailable


def infiniband(count):
    """Nodes with two rails, and a storage card whose name starts as a rail's does."""
    return [
        [Card("mlx5_0"), Card("mlx5_1"), Card("mlx5_10", [f"10.109.0.{node}"], fast=False)]
        for node in range(1, count + 1)
    ]


def roce(count, name="mlx5_", driver="mlx5_core"):
    return [
        [Card(f"{name}{rail}", [f"10.10{rail}.0.{node}"], driver=driver) for rail in (0, 1)]
        for node in range(1, count + 1)
    ]


class SoftLauncher(Launcher):
    def __init__(self, folder, cluster, nodes):
        (folder / "site.yaml").write_text('{"dscp": 26}')
        super().__init__(folder, cluster.prefix, {**cluster.env, "RDMA_LAUNCH_SITE": str(folder / "site.yaml")})
        self.cluster, self.node_count = cluster, nodes

    def finish(self, state="completed", **keys):
        """Submits a job for all nodes, and returns its run once that has ended in this state."""
        self.job(**{"nodes": self.node_count, "cpus_per_node": 2, "memory": "8G", "rdma": "require", **keys})
        run = self.submit()
        assert run.wait()["state"] == state, run.job_log + run.output()
        return run


@contextlib.contextmanager
def soft_launchers(folder):
    """Gives a function that starts a cluster, and returns a launcher on its first node."""
    if reason := why_unavailable():
        unavailable(reason)
    with contextlib.ExitStack() as stack:

        def start(nodes, **options):
            return SoftLauncher(folder, stack.enter_context(soft_cluster(nodes, folder, **options)), len(nodes))

        yield start
