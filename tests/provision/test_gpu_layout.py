import random

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.gpu_layout import gpu_layout

H100, A100 = "0x2330", "0x20b2"
# Each CPU's package and core: two sockets of four cores, with the second threads after all the first.
TWO_SOCKETS = [(cpu // 4 % 2, cpu % 4) for cpu in range(16)]


def machine(root, gpus, cpus=TWO_SOCKETS):
    """Each GPU is its device id, its minor (None without the driver) and its local CPUs."""
    files = {}
    for number, place in enumerate(cpus):
        if place:
            siblings = ",".join(str(it) for it, other in enumerate(cpus) if other == place)
            files[f"sys/devices/system/cpu/cpu{number}/topology/physical_package_id"] = place[0]
            files[f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"] = siblings
    for slot, (device, minor, local) in enumerate(gpus):
        address = f"0000:{slot + 9:02x}:00.0"
        details = {"vendor": "0x10de", "class": "0x030200", "device": device, "local_cpulist": local}
        files.update({f"sys/bus/pci/devices/{address}/{name}": text for name, text in details.items()})
        if minor is not None:
            files[f"proc/driver/nvidia/gpus/{address}/information"] = f"Model: \t NVIDIA\nDevice Minor: \t {minor}"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return [(gpu["type"], gpu["cores"]) for gpu in gpu_layout(root)]


def test_gpus_come_in_the_drivers_order_each_with_its_whole_socket(tmp_path):
    gpus = [(H100, 1, "0-1,8-9"), (A100, 0, "4-7,12-15")]
    assert machine(tmp_path, gpus) == [("a100", "4-7"), ("h100", "0-3")]


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([], []),
        ([(H100, None, "0-3"), (H100, None, "4-7")], [("h100", None)] * 2),
        ([(H100, None, "0-3"), (A100, None, "4-7")], [(None, None)] * 2),
        ([(H100, 0, "0-3"), (H100, 2, "4-7")], [("h100", None)] * 2),
        ([(H100, 0, "0-3"), ("0xffff", 1, "4-7")], [(None, "0-3"), (None, "4-7")]),
        ([(H100, 0, "0-3"), (H100, 1, "0-15")], [("h100", None)] * 2),
        ([(H100, 0, "")], [("h100", None)]),
    ],
)
def test_what_is_in_doubt_for_one_gpu_is_left_out_for_all(tmp_path, gpus, expected):
    assert machine(tmp_path, gpus) == expected


@pytest.mark.parametrize(
    "cpus",
    [
        [(0, 0), (0, 1)],
        [(0, 0), (0, 1), (1, 0)],
        [(0, 0), None, (1, 0), None],
        [(-1, 0), (-1, 1)],
    ],
    ids=["one socket", "unequal sockets", "offline CPUs", "unknown sockets"],
)
def test_only_equal_sockets_give_cores(tmp_path, cpus):
    assert machine(tmp_path, [(H100, 0, "0")], cpus) == [("h100", None)]


@pytest.mark.parametrize("seed", range(20))
def test_cores_are_counted_by_socket_however_the_kernel_numbers_its_cpus(tmp_path, seed):
    chance = random.Random(seed)
    packages, cores, threads = (
        chance.sample(range(200), chance.randint(2, 4)),
        chance.randint(1, 4),
        chance.randint(1, 2),
    )
    cpus = [(package, core) for package in packages for core in range(cores)] * threads
    chance.shuffle(cpus)
    chosen = chance.choice(packages)
    local = ",".join(str(number) for number, (package, _) in enumerate(cpus) if package == chosen)
    first = list(dict.fromkeys(package for package, _ in cpus)).index(chosen) * cores
    assert machine(tmp_path, [(H100, 0, local)], cpus) == [("h100", f"{first}-{first + cores - 1}")]
