"""Builds trees that stand for a node's /."""

import json
import re

from click.testing import CliRunner

from rdma_launch.cli.main import cli

CX7 = ("MT4129", "MT_0000000838")
CX6 = ("MT4125", "MT_0000000359")
ZERO_GID = ":".join(["0000"] * 8)


def roce_gids(host, first=0):
    """A link-local pair and an IPv4 pair, each as RoCE v1 and then v2."""
    addresses = ["fe80:0000:0000:0000:0000:00ff:fe00:0001"] * (1 + first // 2)
    addresses.append(f"0000:0000:0000:0000:0000:ffff:c000:02{host:02x}")
    return [(address, version) for address in addresses for version in ("IB/RoCE v1", "RoCE v2")]


class Tree:
    def __init__(self, root):
        self.root = root
        self.slots = 0
        root.mkdir()

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to("../" * path.count("/") + target)

    def pci(self, switch, numa=0, function=0, on_switch=True):
        """A function below root complex number `switch`."""
        self.slots += function == 0
        bus = f"0000:{0x10 * (switch + 1):02x}"
        address = f"0000:{0x10 * (switch + 1) + 3:02x}:{self.slots % 32:02x}.{function}"
        upstream = f"{bus}:01.0/0000:{0x10 * (switch + 1) + 1:02x}:00.0" if on_switch else f"{bus}:{self.slots:02x}.1"
        path = f"sys/devices/pci{bus}/{upstream}/{address}"
        self.write(f"{path}/numa_node", numa)
        self.link(f"sys/bus/pci/devices/{address}", path)
        return path

    def gpu(self, switch, **place):
        path = self.pci(switch, **place)
        self.write(f"{path}/vendor", "0x10de")
        self.write(f"{path}/class", "0x030200")

    def hca(self, name, rate=400, layer="InfiniBand", state="4: ACTIVE", model=CX7, lanes=4, pci=None, gids=(), port=1):
        device = f"sys/class/infiniband/{name}"
        files = {"state": state, "link_layer": layer, "rate": f"{rate} Gb/sec ({lanes}X NDR)"}
        files["phys_state"] = "2: Polling" if state == "1: DOWN" else "5: LinkUp"
        for file, text in files.items():
            self.write(f"{device}/ports/{port}/{file}", text)
        for file, text in zip(("hca_type", "board_id"), model or (), strict=False):
            self.write(f"{device}/{file}", text)
        if pci:
            self.link(f"{device}/device", pci)
        if gids:
            self.gids(name, gids)

    def gids(self, name, gids):
        port = f"sys/class/infiniband/{name}/ports/1"
        for index, (address, version) in enumerate(gids):
            self.write(f"{port}/gids/{index}", address)
            self.write(f"{port}/gid_attrs/types/{index}", version)
        self.write(f"{port}/gids/{len(gids)}", ZERO_GID)

    def interface(self, name, state="up", speed=None, default=False):
        self.write(f"sys/class/net/{name}/operstate", state)
        if speed:
            self.write(f"sys/class/net/{name}/speed", speed)
        if default:
            self.write("proc/net/route", f"Iface\tDestination\n{name}\t00000000\t0102A8C0\t0003\t0\t0\t0\t00000000\t0")

    def site(self, **keys):
        self.write("etc/rdma-launch/site.yaml", json.dumps(keys))

    def add_flattened(self, text):
        """From `path:content` lines."""
        for line in text.splitlines():
            path, _, content = line.partition(":")
            self.write(f"sys/class/infiniband/{path}", content)

    def add_ibstat(self, text):
        for name, block in re.findall(r"CA '(\w+)'(.*?)(?=\nCA '|\Z)", text, re.DOTALL):
            field = dict(re.findall(r"^\s*([\w ]+): (\S+)", block, re.MULTILINE))
            state = "4: ACTIVE" if field["State"] == "Active" else "1: DOWN"
            self.hca(name, field["Rate"], field["Link layer"], state, model=[field["CA type"]])

    def invoke(self, *arguments, env=None):
        return CliRunner().invoke(cli, ["probe", "--root", str(self.root), *arguments], env=env, catch_exceptions=False)

    def probe(self, *arguments, env=None):
        done = self.invoke("--json", *arguments, env=env)
        assert done.exit_code == 0, done.output
        return Report(json.loads(done.stdout))


class Report(dict):
    @property
    def env(self):
        """Without the weight sync's variables, which only repeat NCCL's."""
        return {
            name: it for name, it in self["env"].items() if not name.startswith(("MC_", "NVSHMEM_", "RDMA_LAUNCH_"))
        }

    @property
    def hcas(self):
        assert self.env["NCCL_IB_HCA"].startswith("=")
        return [name.removesuffix(":1") for name in self.env["NCCL_IB_HCA"][1:].split(",")]

    @property
    def faults(self):
        """The id, severity and subject of each warning and error."""
        return [
            (finding["id"], finding["severity"], finding["message"].partition(":")[0])
            for finding in self["findings"]
            if finding["severity"] != "info"
        ]

    @property
    def ids(self):
        return [finding["id"] for finding in self["findings"]]
