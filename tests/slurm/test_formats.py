import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.slurm.allocation import failed_nodes, srun_command
from rdma_launch.slurm.formats import parse_memory, parse_time
from rdma_launch.slurm.nodes import NodeShape, parse_shapes

PARTITIONS = """\
PartitionName=cpu AllowGroups=ALL Default=YES MaxCPUsPerNode=UNLIMITED MaxMemPerNode=UNLIMITED
PartitionName=gpu AllowGroups=ALL Default=NO MaxCPUsPerNode=100 MaxMemPerCPU=4000
"""
NODES = """\
NodeName=c1 CPUEfctv=62 CPUTot=64 Gres=(null) RealMemory=9000 MemSpecLimit=1000 Partitions=cpu Reason=RealMemory=1
NodeName=g1 CPUTot=128 Gres=gpu:a100:4(S:0,1),gpu:t4:1,gpumem:80,shard:8 RealMemory=999999 Partitions=all,gpu
"""


def test_node_shapes_respect_reserved_resources_and_partition_limits():
    assert parse_shapes(PARTITIONS, NODES, None, None) == [NodeShape(62, 8000, 0)]
    assert parse_shapes(PARTITIONS, NODES, "gpu", None) == [NodeShape(100, 400000, 5)]
    assert parse_shapes(PARTITIONS, NODES, "gpu", "a100") == [NodeShape(100, 400000, 4)]
    assert parse_shapes(PARTITIONS, NODES, "absent", None) == []


@given(st.text())
def test_text_after_a_nodes_fields_changes_nothing(reason):
    line = NODES.splitlines()[0] + " ".join(reason.splitlines())
    assert parse_shapes(PARTITIONS, line, None, None) == [NodeShape(62, 8000, 0)]


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_form_of_time(d, h, m, s):
    forms = {
        f"{m}": m * 60,
        f"{m}:{s:02}": m * 60 + s,
        f"{h}:{m:02}:{s:02}": h * 3600 + m * 60 + s,
        f"{d}-{h}": d * 86400 + h * 3600,
        f"{d}-{h}:{m}": d * 86400 + h * 3600 + m * 60,
        f"{d}-{h}:{m}:{s}": d * 86400 + h * 3600 + m * 60 + s,
    }
    assert {text: parse_time(text) for text in forms} == forms


@given(st.integers(0, 10**6))
def test_every_form_of_memory(n):
    assert [parse_memory(f"{n}{unit}") for unit in ("", "M", "g", " GiB", "TB")] == [n, n, n << 10, n << 10, n << 20]


@pytest.mark.parametrize("parse", [parse_time, parse_memory])
@pytest.mark.parametrize("text", ["", "-1", "1:2:3:4", "4h", "1e3", "1\n", "٣"])
def test_other_text_is_refused(parse, text):
    with pytest.raises(ValueError, match="Write"):
        parse(text)


def test_srun_is_given_the_cpu_count_again():
    assert "--cpus-per-task=8" in srun_command(3, {"SLURM_CPUS_PER_TASK": "8"})
    assert "--whole" in srun_command(3, {})


def test_failed_tasks_are_told_from_other_errors():
    assert failed_nodes("srun: error: gpu-07: task 1: Exited with exit code 2") == "gpu-07"
    assert failed_nodes("srun: error: Unable to create step") is None
