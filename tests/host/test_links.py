"""With the real `ip`, in a network namespace."""

import json
import subprocess
import sys

import pytest

from rdma_launch.host.policy import KEEPABLE
from support.needs import needs, needs_namespace
from support.places import ROOT

OFFLINE = ROOT / "tools/offline"
ADD_THEN_REMOVE = """
import sys
from pathlib import Path
from rdma_launch.host import links, system
from rdma_launch.host.policy import Policy, Rail

system.STATE = Path(sys.argv[1])
for changes in links.link_changes(Rail("lo", address="192.0.2.1/24"), 0, None), links.leftovers(Policy("roce")):
    for change in changes:
        change.apply()
    print(system.run("ip", "-json", "-details", "rule", "show", "priority", "4791").strip())
"""


def test_a_rails_rule_is_one_that_networkd_spares_and_that_we_can_remove(tmp_path):
    needs("ip")
    needs_namespace()
    said = subprocess.check_output([OFFLINE, sys.executable, "-c", ADD_THEN_REMOVE, tmp_path], text=True)
    (rule,), left = map(json.loads, said.splitlines())
    assert (rule["src"], rule["protocol"], left) == ("192.0.2.1", "kernel", [])


SET_THEN_UNDO = """
import json, sys
from dataclasses import asdict
from pathlib import Path
from rdma_launch.host import links, rails, system
from rdma_launch.host.policy import Policy

folder, case = Path(sys.argv[1]), json.loads(sys.argv[2])
system.STATE, system.RUN = folder / "state", folder
(folder / "sys/class/net/rail0").mkdir(parents=True)
policy = Policy.from_json({"fabric": "roce", "mtu": 4200, **case["policy"]})
look = "ip -o link show rail0 | grep -oE '[<,]UP|mtu [0-9]+'; ip -o -4 address show rail0 | awk '{print $4}'"
look += "; ip rule | wc -l; cat /proc/sys/net/ipv4/conf/rail0/arp_ignore"

def shell(script):
    return system.run("sh", "-ec", script).split()

shell("ip link add rail0 type veth peer far0; ip link set far0 up; " + case["before"])
said = {"found": shell(look)}
links.note_what_is_found(policy)
system.save_state(rails.POLICY, asdict(policy))
said["set"] = [change.what for change in rails.converge(policy, folder)]
shell(case["between"])
rails.converge(policy, folder) if case["reboot"] else None
said["disruptive"] = any(change.disruptive for change in rails.undoing_changes(folder))
for change in rails.withdrawal():
    change.apply()
rails.undo(folder)
said["left"] = shell(look)
print(json.dumps({**said, "state": [path.name for path in system.STATE.glob("*")]}))
"""
ADDRESSED = {"rails": [{"interface": "rail0", "address": "192.0.2.1/24", "gateway": "192.0.2.254"}]}


@pytest.fixture
def set_then_undo(tmp_path):
    needs("ip")
    needs_namespace()

    def run(policy, before="", between="", reboot=False):
        case = json.dumps({"policy": policy, "before": before, "between": between, "reboot": reboot})
        said = json.loads(subprocess.check_output([OFFLINE, sys.executable, "-c", SET_THEN_UNDO, tmp_path, case]))
        assert said["state"] == []
        return said

    return run


def test_what_was_found_comes_back(set_then_undo):
    said = set_then_undo(ADDRESSED, before="ip link set rail0 mtu 9000")
    assert "rail0 MTU" in said["set"] and said["disruptive"] and said["left"] == said["found"]


def test_what_the_site_has_done_since_stays(set_then_undo):
    said = set_then_undo(ADDRESSED, between="ip link set rail0 mtu 8000; ip address add 198.51.100.1/24 dev rail0")
    assert said["left"][:4] == [",UP", "mtu", "8000", "198.51.100.1/24"]


def test_an_address_of_the_sites_stays_even_if_we_set_it_first_at_a_boot(set_then_undo):
    before = "ip link set rail0 up; ip address add 192.0.2.1/24 dev rail0"
    said = set_then_undo(ADDRESSED, before, between="ip address flush rail0; ip link set rail0 down", reboot=True)
    assert said["left"] == said["found"]


@pytest.mark.parametrize(("keep", "before"), [(KEEPABLE, ""), ((), "ip link set rail0 up mtu 4200")])
def test_a_rail_that_we_never_changed_needs_no_drain(set_then_undo, keep, before):
    said = set_then_undo({"rails": [{"interface": "rail0"}], "keep": keep}, before)
    assert (said["set"], said["disruptive"], said["left"]) == ([], False, said["found"])
