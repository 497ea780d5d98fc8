"""SONiC's script, run by bash against stand-ins for the switch's two commands."""

import subprocess

import jinja2
import pytest

from support.places import ROOT

STAND_INS = """
config() { echo "config $*"; }
sonic-db-cli() {
  case "$2 $3" in
    "KEYS DEVICE_NEIGHBOR|*") for it in $NEIGHBOURS; do echo "DEVICE_NEIGHBOR|$it"; done; echo ;;
    KEYS*) echo "DSCP_TO_TC_MAP|AZURE" ;;
    *) echo "$*" ;;
  esac
}
"""


def on_a_switch(neighbours):
    script = jinja2.Template((ROOT / "roles/roce/templates/sonic.j2").read_text(), trim_blocks=True).render(
        roce_switch_ports={"sonic": ["Ethernet0", "Ethernet8"]},
        _roce_qos={"dscp": 26, "priority": 3, "cnp_dscp": 48, "cnp_priority": 6, "pfc": True},
        _roce_switch_mtu=9214,
    )
    return subprocess.run(
        ["bash", "-c", f"NEIGHBOURS='{neighbours}'{STAND_INS}{script}"], capture_output=True, text=True
    )


@pytest.mark.parametrize("neighbours", ["", "Ethernet0 Ethernet4 Ethernet8"])
def test_each_port_gets_pfc_and_ecn(neighbours):
    done = on_a_switch(neighbours)
    assert (done.returncode, done.stderr) == (0, "")
    for port in ("Ethernet0", "Ethernet8"):
        assert f"pfc priority {port} 3 on\nCONFIG_DB HSET QUEUE|{port}|3 wred_profile AZURE_LOSSLESS" in done.stdout


def test_a_port_that_sonic_would_skip_stops_the_script_before_any_change():
    done = on_a_switch("Ethernet0 Ethernet80")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Ethernet8 would get no PFC") and "Ethernet0" not in done.stderr
