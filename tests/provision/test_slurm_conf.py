"""What the roles tell Slurm, and which jobs a change of that would end."""

import pytest
from ansible_collections.rdma_launch.cluster.plugins.filter.cluster import own_faults
from ansible_collections.rdma_launch.cluster.plugins.module_utils.slurm_jobs import Job, Layout, harms
from ansible_collections.rdma_launch.cluster.plugins.module_utils.slurm_node import environment_of
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.host import Host
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.roster import merged_roster
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.slurm_conf import (
    SlurmConf,
    release_problems,
    slurm_pairs,
)
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.variables import read_settings
from hypothesis import given
from hypothesis import strategies as st

from support.surveys import facts

H100S = [{"type": "h100", "cores": cores} for cores in ("0-7", "8-15") for _ in range(4)]
UNTYPED = [{"type": None, "cores": None}] * 8
GROUPS = {"compute": ["gpu01", "gpu02"], "first": ["gpu01"], "second": ["gpu02"]}
RUNNING = Job("1", "ann", False, ["main"], 1, nodes=["gpu02"])
QUEUED = Job("2", "ann", True, ["main"], 1)


def settings(**variables):
    return read_settings({"rdma_fabric": "roce", **variables})[0]


def member(number, found, it):
    return Host(f"gpu{number:02}", it, ["compute"]).member(facts(number, **{"gpu_driver": "580", **found}))


def files(count=2, found=None, **variables):
    it = settings(**variables)
    members = {f"gpu{number:02}": member(number, found or {"gpu_layout": H100S}, it) for number in range(1, count + 1)}
    return SlurmConf(members, "gpu01", GROUPS, it).files


def layout(*arguments, **keys):
    return Layout.parse(files(*arguments, **keys)["/etc/slurm/slurm.conf"])


def gres(**keys):
    return [
        line.removesuffix(" Flags=nvidia_gpu_env") for line in files(1, **keys)["/etc/slurm/gres.conf"].splitlines()[1:]
    ]


def test_gpus_have_their_type_and_their_sockets_cores():
    assert layout().nodes["gpu01"]["gres"] == "gpu:h100:8"
    assert gres() == [
        "NodeName=gpu01 Name=gpu Type=h100 File=/dev/nvidia[0-3] Cores=0-7",
        "NodeName=gpu01 Name=gpu Type=h100 File=/dev/nvidia[4-7] Cores=8-15",
    ]
    for own in ({"slurm_gpu_cores": False}, {"slurm_settings": {"SlurmdParameters": "l3cache_as_socket"}}):
        assert gres(**own) == ["NodeName=gpu01 Name=gpu Type=h100 File=/dev/nvidia[0-7]"]
    assert gres(slurm_node_options={"gres": "gpu:8", "Sockets": 1}) == ["NodeName=gpu01 Name=gpu File=/dev/nvidia[0-7]"]


def test_gpus_keep_their_type_while_it_cannot_be_read():
    first = merged_roster({"gpu01": member(1, {"gpu_layout": H100S}, settings())}, [], GROUPS, settings())
    assert (
        merged_roster({"gpu01": member(1, {"gpu_layout": UNTYPED}, settings())}, [first], GROUPS, settings()) == first
    )


@pytest.mark.parametrize(("asked", "cores"), [(None, None), (True, "0-7")])
def test_a_node_of_the_first_release_gains_types_and_on_request_cores(asked, cores):
    it = settings(slurm_gpu_cores=asked)
    now = member(1, {"gpu_layout": H100S}, it)
    roster = {"members": {"gpu01": {key: now[key] for key in now if not key.startswith("gpu_")}}}
    for _ in range(2):
        roster = merged_roster({"gpu01": now}, [roster], GROUPS, it)
        conf = SlurmConf(roster["members"], "gpu01", GROUPS, it)
        assert conf.gpus(roster["members"]["gpu01"])[0] == {"type": "h100", "cores": cores}


def partitions(**groups):
    return {"slurm_partitions": [{"name": name, "group": group} for name, group in groups.items()]}


@pytest.mark.parametrize(
    ("job", "change", "harm"),
    [
        (RUNNING, partitions(gpu="compute"), "the partition main would go"),
        (QUEUED, partitions(gpu="compute"), "the partition main would go"),
        (RUNNING, partitions(main="first", other="second"), None),
        (Job("2", "ann", True, ["main"], 1, required=["gpu02"]), partitions(main="first"), "gpu02 would leave"),
        (Job("2", "ann", True, ["main"], 2), {"count": 1}, "would have only 1 node"),
        (Job("2", "ann", True, ["main"], 3), {"count": 1}, None),
        (RUNNING, {"count": 1}, "the node gpu02 would go"),
        (QUEUED, {"count": 1}, None),
        (RUNNING, {"found": {"gpu_layout": UNTYPED}}, "GPUs of gpu02 would change"),
        (RUNNING, {"found": {"gpus": 7, "gpu_layout": H100S[:7]}}, "GPUs of gpu02 would change"),
        (RUNNING, {"slurm_node_options": {"CoresPerSocket": 7}}, "cores or GPUs"),
        (RUNNING, {"slurm_node_options": {"Sockets": 1, "CoresPerSocket": 16, "Weight": 2}}, None),
        (RUNNING, {"slurm_cgroups": False}, "proctracktype would change"),
        (QUEUED, {"slurm_cgroups": False}, None),
        (QUEUED, {"slurm_settings": {"selecttype": "select/linear"}}, "selecttype would change"),
    ],
)
def test_what_a_change_would_take_from_a_job(job, change, harm):
    found = " | ".join(harms(job, layout(), layout(**change)))
    assert harm in found if harm else found == ""


def test_gpus_may_gain_a_type_under_a_running_job():
    shown = "NodeName=gpu02 CoresPerSocket=8 Gres=gpu:8(S:0-1) Sockets=2 NodeAddr=10.0.0.2 Reason=see Sockets=9\n"
    assert list(harms(RUNNING, Layout.parse(f"{shown}PartitionName=main Nodes=gpu02"), layout())) == []


@given(st.dictionaries(st.from_regex("[a-m]{1,5}", fullmatch=True), st.text("ab= /,:", max_size=8), min_size=1))
def test_the_guard_reads_what_the_roles_write(options):
    assert Layout.parse("\n".join(slurm_pairs(options))).options == options


@pytest.mark.parametrize(
    ("controller", "node", "refused"),
    [
        ("ubuntu24.04", "ubuntu22.04", True),
        ("ubuntu22.04", "debian12", True),
        ("debian13", "debian12", True),
        ("debian13", "ubuntu24.04", False),
        ("ubuntu24.04", "debian12", False),
    ],
)
def test_slurms_that_cannot_talk_are_refused(controller, node, refused):
    systems = [{"distribution": name[:6], "version": name[6:]} for name in (controller, node)]
    host = Host("gpu01", settings(), ["compute"])
    releases = {
        "head": host.slurm_release(facts(system=systems[0])),
        "node": host.slurm_release(facts(system=systems[1])),
    }
    assert [name for name, _ in release_problems(releases, "head")] == ["node"] * refused
    releases["node"] = host.slurm_release(facts(system=systems[1], slurm={"release": releases["head"]}))
    assert list(release_problems(releases, "head")) == []


@pytest.mark.parametrize("words", ["-D\0-f\0/cm/a.conf", "-Df/cm/a.conf", "-Dvf\0/cm/a.conf\0-L\0/log"])
def test_slurms_commands_are_found_beside_its_daemon(tmp_path, words):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/scontrol").touch()
    (tmp_path / "exe").symlink_to(tmp_path / "sbin/slurmd (deleted)")
    (tmp_path / "cmdline").write_text(f"slurmd\0{words}\0")
    (tmp_path / "environ").write_text("MY_SLURM_CONF=/x\0SLURM_CONF=/cm/b.conf\0TOKEN=hush\0")
    assert environment_of(tmp_path) == {"SLURM_CONF": "/cm/a.conf", "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}


def test_an_error_that_every_node_has_drains_none():
    errors = {"a": ["bandwidth-low", "mtu-low"], "b": ["bandwidth-low", "mtu-low", "port-down"]}
    errors.update(busy=["mtu-low"], dead=["host-failed"])
    verdict = {"errors": errors, "measured": ["a", "b"]}
    assert own_faults(verdict, list(errors)) == {"a": [], "b": ["port-down"], "busy": [], "dead": ["host-failed"]}
    assert own_faults({**verdict, "measured": ["a", "b", "fine"]}, [*errors, "fine"]) == errors
