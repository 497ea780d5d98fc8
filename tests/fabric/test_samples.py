"""Trees grown from what real machines printed."""

import re

from support.places import shared
from support.sysfs import roce_gids


def test_an_h100_node_with_eight_rails_and_a_bonded_storage_nic(tree):
    tree.add_flattened(shared("samples/sysfs_infiniband_h100.txt").read_text())
    report = tree.probe()
    assert report.hcas == [f"mlx5_{n}" for n in (0, 1, 4, 5, 6, 7, 8, 9)]
    assert (list(report["left_out"]), report.faults) == (["mlx5_bond_0:1"], [])


def test_a_roce_node_with_two_rails_down_and_four_slower_cards(tree):
    tree.add_ibstat(shared("samples/ibstat_h100_roce_ports_down.txt").read_text())
    report = tree.probe()
    assert report.hcas == [f"mlx5_{n}" for n in (0, 3, 4, 6, 9, 10)]
    assert report.faults == [("port-down", "warning", "mlx5_5"), ("port-down", "warning", "mlx5_11")]


def test_the_gid_index_is_looked_up_and_is_not_3(tree):
    rows = re.findall(r"^mlx5_0\s+1\s+\d+\s+(\S+).*\sv(\d)\s", shared("samples/show_gids_cx6.txt").read_text(), re.M)
    tree.hca("mlx5_0", layer="Ethernet", gids=[(gid, "RoCE v2" if v == "2" else "IB/RoCE v1") for gid, v in rows])
    assert tree.probe("--nccl-version", "2.18.5").env["NCCL_IB_GID_INDEX"] == "5"


def test_devices_with_udev_names(tree):
    rows = re.findall(r"(\S+) port 1 ==> \S+ \((\w+)\)", shared("samples/ibdev2netdev_roce_names.txt").read_text())
    for n, (name, state) in enumerate(rows):
        tree.hca(name, layer="Ethernet", state="4: ACTIVE" if state == "Up" else "1: DOWN", gids=roce_gids(n))
    assert tree.probe().hcas == ["roceP2p1s0f1", "rocep1s0f1"]


def test_each_gpu_gets_the_nics_that_nvidia_smi_calls_pix(tree):
    lines = shared("samples/nvidia_smi_topo_8gpu_8nic.txt").read_text().splitlines()
    nearest = [[n for n, cell in enumerate(line.split()[9:17]) if cell == "PIX"] for line in lines[1:9]]
    for nics in nearest:
        tree.gpu(nics[0], numa=nics[0] // 4)
    for nic in range(8):
        tree.hca(f"mlx5_{nic}", pci=tree.pci(next(nics[0] for nics in nearest if nic in nics), numa=nic // 4))
    for gpu, nics in enumerate(nearest):
        assert tree.probe(env={"CUDA_VISIBLE_DEVICES": str(gpu)}).hcas == [f"mlx5_{nic}" for nic in nics]
