import ctypes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.fabric.choices import number, selects_port
from rdma_launch.nccl import NAMES, variable_problems, with_config_files
from support.places import shared


@pytest.mark.parametrize(
    ("name", "value", "severity", "words"),
    [
        *(("NCCL_IB_TIMEOUT", value, "error", "exponent, not microseconds") for value in ("50", "100", "200", "32")),
        ("NCCL_IB_TIMEOUT", "0", "warning", "for ever"),
        ("NCCL_IB_TIMEOUT", "5", "warning", "fraction of a second"),
        ("NCCL_IB_TIMEOUT", "022", "warning", "as 18"),
        ("NCCL_IB_RETRY_CNT", "8", "error", "Write 7"),
        ("NCCL_IB_DISABLE", "true", "error", "0 or 1"),
        ("NCCL_IB_TC", "256", "error", "DSCP x 4"),
        ("NCCL_IB_QPS_PER_CONNECTION", "0", "error", "1 to 128"),
        ("NCCL_MIN_NCHANNELS", "65536", "warning", "not a size"),
        ("NCCL_DEBUG", "verbose", "error", "WARN, INFO"),
        ("NCCL_NET_GDR_LEVEL", "far", "error", "PXB"),
        ("NCCL_NET_GDR_LEVEL", "sys", "error", "SYS"),
        ("NCCL_IB_ADDR_FAMILY", "af_inet6", "error", "AF_INET6"),
        ("NCCL_IB_HCA", "^mlx5_0,^mlx5_1", "error", "once, at the front"),
        ("NCCL_IB_HCA", "mlx5_0, mlx5_1", "error", "commas alone"),
        ("GLOO_SOCKET_IFNAME", "=eth0", "error", "exact names"),
        ("NCCL_IB_TIMOUT", "22", "warning", "`NCCL_IB_TIMEOUT`"),
        ("nccl_debug", "INFO", "warning", "`NCCL_DEBUG`"),
        ("NCCL_QQQQQQQQQQ", "1", "warning", "plug-in"),
    ],
)
def test_a_bad_variable_is_named_with_its_fix(name, value, severity, words):
    (problem,) = variable_problems(name, value)
    assert problem.severity == severity and name in problem.message and words in str(problem)


@pytest.mark.parametrize(
    "setting",
    [
        *("NCCL_IB_TIMEOUT=31", "NCCL_IB_RETRY_CNT=7", "NCCL_IB_TC=0x6a", "NCCL_IB_GID_INDEX=-1", "NCCL_DEBUG=info"),
        *("NCCL_NET_GDR_LEVEL=2", "NCCL_IB_HCA=^=mlx5_0:1,mlx5_1", "NCCL_IB_TIMEOUT=", "NCCL_VERSION=2.28.9"),
        *("NCCL_IBEXT_DISABLE=1", "NCCL_ASYNC_ERROR_HANDLING=1", "TORCH_NCCL_BLOCKING_WAIT=1", "PATH=a b"),
        *("NCCL_IB_IS_GLOBAL=1", "NCCL_TESTS_SPLIT_MASK=0x7", "NCCL_P2P_LEVEL=NVL"),
    ],
)
def test_a_sound_variable_passes(setting):
    assert list(variable_problems(*setting.split("=", 1))) == []


def test_every_published_name_is_known():
    assert set(shared("facts/nccl_vars.txt").read_text().partition("\n")[2].split()) == NAMES


@given(st.text("0123456789abfxX+- ", max_size=12))
def test_numbers_are_read_as_c_reads_them(text):
    buffer, end = ctypes.create_string_buffer(text.encode()), ctypes.c_char_p()
    strtoll = ctypes.CDLL(None).strtoll
    strtoll.restype = ctypes.c_longlong
    value = strtoll(buffer, ctypes.byref(end), 0)
    whole = text.strip() and not end.value.strip()
    assert number(text) == (value if whole else None)


@given(st.sampled_from(sorted(NAMES)), st.text())
def test_no_value_breaks_the_check(name, value):
    assert all(name in problem.message for problem in variable_problems(name, value))


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [
        ("", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("=mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("=mlx5_1:2,mlx5_10", "mlx5_1:2 mlx5_10:1"),
        ("^=mlx5_1", "mlx5_10:1"),
        ("^mlx5", ""),
    ],
)
def test_ports_are_selected_as_nccl_does(setting, chosen):
    ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1)]
    assert [f"{device}:{port}" for device, port in ports if selects_port(setting, device, port)] == chosen.split()


def test_the_environment_beats_nccls_own_file(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_NET=Socket\n# NCCL_IB_SL=1\nNCCL_IB_HCA==mlx5_0\nNCCL_IB_TC=1\n")
    env = {"HOME": str(tmp_path), "NCCL_IB_TC": "106"}
    assert with_config_files(env) == {**env, "NCCL_NET": "Socket", "NCCL_IB_HCA": "=mlx5_0"}


def test_check_warns_of_a_shell_that_turns_verbs_off(launcher):
    launcher.job(nodes=2, command=["true"], runner="none", rdma="require")
    found = launcher.json("check", "job.yaml", env={"NCCL_IB_DISABLE": "1"})["findings"]
    assert [it["severity"] for it in found if "NCCL_IB_DISABLE=1 puts the job on TCP" in it["message"]] == ["warning"]
