"""The rails beside real netplan, systemd-networkd and NetworkManager.

m1 has netplan and m2 NetworkManager. On each, the site configures eth1, and nothing configures eth2. The containers'
tests share their machines, and run in this file's order. Only a guest has udev and VLANs.
"""

import base64
import contextlib
import copy
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from labkit.machines.lab import Machines
from support.launcher import wait_for
from support.places import ROOT
from support.site import Site

pytestmark = [pytest.mark.guests, pytest.mark.timeout(1800), pytest.mark.xdist_group("network-managers")]

FIRST_RELEASE = "bfc5ed6"
INSTALL = "apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends >/dev/null"
NETPLAN = f"""{INSTALL} netplan.io
install -m 600 /dev/stdin /etc/netplan/50-site.yaml <<END
network:
  version: 2
  ethernets:
    eth1:
      mtu: 2000
      addresses: [192.0.2.11/24]
      routes: [{{to: 198.51.100.0/24, via: 192.0.2.1}}]
END
# A container has no udev to tell.
systemctl is-active -q systemd-udevd || ln -s /bin/true /usr/local/sbin/udevadm
systemctl enable --now systemd-networkd; netplan apply"""
NETWORK_MANAGER = f"""mkdir -p /etc/NetworkManager/conf.d
printf '[keyfile]\\nunmanaged-devices=interface-name:eth0\\n' > /etc/NetworkManager/conf.d/50-site.conf
{INSTALL} network-manager
nmcli connection add type ethernet ifname eth1 con-name site ipv6.method disabled \\
    ipv4.method manual ipv4.addresses 192.0.2.12/24 ipv4.routes '198.51.100.0/24 192.0.2.1'
nmcli connection up site"""
LIVE = """ip -o link | sed -nE 's/^[0-9]+: (eth[0-9.]+).*[<,](UP)[,>].* mtu ([0-9]+).*/\\1 \\2 mtu \\3/p'
ip -o -4 address | awk '{print $2, $4}'
ip -4 route show table all | grep -v 'table local' | sed -E 's/ (proto|metric) \\w+//g'
ip -4 rule
grep . /proc/sys/net/ipv4/conf/eth*/{rp_filter,arp_ignore,arp_announce}"""
FILES = """cd /etc
find netplan systemd/network NetworkManager -printf '%p %l\\n' -type f -exec md5sum {} + 2>&- || true
ls /var/lib/rdma-launch 2>&- | grep json || true"""
WATCH = "systemd-run -q --unit=events -p StandardOutput=truncate:/run/events ip -4 monitor address route rule"
LOSSES = "systemctl stop events; grep Deleted /run/events || true"


class Rails(Site):
    """An operator who runs only the rails' role."""

    def run(self, *steps, checkout=None, **options):
        """Import these task files, and give each host's result of each."""
        report = "RESULT {{ inventory_hostname }} {{ _rails_state | to_json | b64encode }}"
        tasks = []
        for step in steps:
            tasks.append({"import_role": {"name": "rdma_launch.cluster.rails", "tasks_from": step}})
            tasks.append({"debug": {"msg": report}})
        play = {"hosts": "compute", "gather_facts": False, "become": True, "tasks": tasks}
        file = (checkout / "playbooks" if checkout else self.machines.folder) / "rails.yml"
        file.write_text(json.dumps([{"import_playbook": str((checkout or ROOT) / "playbooks/survey.yml")}, play]))
        results = {}
        for host, text in re.findall(r"RESULT (m\d) ([\w+/=]+)", self.play(str(file), **options).output):
            results.setdefault(host, []).append(json.loads(base64.b64decode(text)))
        return results

    def lines(self, host, script=LIVE):
        return {line.strip() for line in self.on(host, script).splitlines()}

    def holds(self, host, expected):
        """Wait for this live state, and see that it lasts."""
        with contextlib.suppress(AssertionError):
            wait_for(lambda: self.lines(host) == expected, 30)
        assert self.lines(host, f"sleep 1; {LIVE}") == expected

    def each(self, work):
        with ThreadPoolExecutor() as pool:
            return dict(zip(self.compute, pool.map(work, self.compute), strict=True))


def prepared(machines):
    site = Rails(machines)
    site.each(lambda host: site.on(host, {"m1": NETPLAN, "m2": NETWORK_MANAGER}[host]))
    for host in site.compute.values():
        host["rdma_rails"][0]["gateway"] = "10.78.0.254"
    site.found, site.found_files = site.each(site.lines), site.each(lambda host: site.lines(host, FILES))
    return site


@pytest.fixture(scope="module")
def site():
    with Machines.temporary("containers", 2) as machines:
        site = prepared(machines)
        site.first = site.run("plan_removal", "main", "apply", "plan")
        site.wanted = site.each(site.lines)
        yield site


def survives(site, host, *commands):
    for command in commands:
        site.on(host, command)
        site.holds(host, site.wanted[host])
        assert host != "m1" or "failed" not in site.on(host, "networkctl list")


def test_our_settings_join_the_sites(site):
    for host, (removal, plan, _, again) in site.first.items():
        number = host[1]
        assert (removal["pending"], plan["links_pending"], again["pending"]) == ([], True, [])
        assert site.wanted[host] >= {
            "eth1 UP mtu 4200",
            "eth2 UP mtu 4200",
            f"eth1 192.0.2.1{number}/24",
            "198.51.100.0/24 via 192.0.2.1 dev eth1",
            f"eth1 10.78.0.1{number}/24",
            f"eth2 10.79.0.1{number}/24",
            "default via 10.78.0.254 dev eth1 table 4791",
            f"4792:\tfrom 10.79.0.1{number} lookup 4792",
        }
        assert site.lines(host, FILES) > site.found_files[host]


def test_the_rails_survive_netplan_and_networkd(site):
    # First, while networkd has not read our files.
    survives(site, "m1", "networkctl reconfigure eth1; sleep 2")
    # From here on, networkd's own settings must do.
    site.on("m1", "systemctl stop rdma-launch-links.path")
    site.on("m1", WATCH)
    survives(site, "m1", "systemctl restart systemd-networkd")
    assert site.on("m1", LOSSES) == ""
    survives(site, "m1", "netplan apply", "networkctl reconfigure eth1")


def test_the_rails_survive_network_manager(site):
    site.on("m2", WATCH)
    survives(site, "m2", "systemctl restart NetworkManager; nm-online -sq")
    assert site.on("m2", LOSSES) == ""
    survives(site, "m2", "nmcli connection up site", "nmcli device reapply eth1")


@pytest.mark.soak
def test_the_rails_survive_a_reboot(site):
    site.each(site.machines.reboot)
    for host in site.compute:
        site.holds(host, site.wanted[host])
    assert [plan["pending"] for (plan,) in site.run("plan").values()] == [[], []]


@pytest.mark.soak
def test_removal_leaves_what_was_found(site):
    # Like a run that was cut off after its first step.
    site.on("m2", "cd /var/lib/rdma-launch; mv rails.json rails-leaving.json")
    for host, (plan, _, again) in site.run("plan_removal", "remove", "plan_removal").items():
        assert (plan["disruptive"], again["pending"]) == (True, [])
        site.holds(host, site.found[host])
        assert site.lines(host, FILES) == site.found_files[host]
        assert "pcp" in site.on(host, "mlnx_qos -i eth1")
    assert "unmanaged" not in site.on("m2", "nmcli -g GENERAL.STATE device show eth2")


@pytest.mark.soak
def test_a_node_of_the_first_release_upgrades_and_leaves_undisturbed(site, tmp_path):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    site.each(lambda host: site.on(host, "rm -rf /var/lib/rdma-launch /opt/rdma-launch"))
    site.run("main", "apply", checkout=tmp_path)
    site.each(site.machines.reboot)
    site.each(lambda host: site.on(host, f"sleep 3; systemctl start rdma-launch-rails; {WATCH}"))
    before = site.each(site.lines)
    for host, (plan, _, again) in site.run("main", "apply", "plan").items():
        assert (bool(plan["pending"]), plan["disruptive"], again["pending"]) == (True, False, [])
        assert (site.on(host, LOSSES), site.lines(host)) == ("", before[host])
    site.on("m1", "systemctl stop rdma-launch-links.path")
    site.on("m1", "netplan apply")
    site.holds("m1", site.wanted["m1"])
    # That release kept the site's profile from its rail.
    site.each(site.machines.reboot)
    for host in site.compute:
        site.holds(host, site.wanted[host])
    site.run("remove")
    for host in site.compute:
        assert not [line for line in site.lines(host) if "10.78." in line or "10.79." in line]
        assert site.lines(host, FILES) == site.found_files[host]


@pytest.mark.soak
def test_an_address_that_netplan_gives_too_stays_netplans(site):
    inventory = copy.deepcopy(site.compute["m1"]["rdma_rails"])
    site.on("m1", "netplan apply")
    site.compute["m1"]["rdma_rails"][0] = {"interface": "eth1", "address": "192.0.2.11/24"}
    site.run("main", "apply")
    site.compute["m1"]["rdma_rails"] = inventory
    site.wanted["m1"] = site.lines("m1")
    site.on("m1", "systemctl stop rdma-launch-links.path")
    survives(site, "m1", "systemctl restart systemd-networkd", "netplan apply")
    site.machines.reboot("m1")
    survives(site, "m1", "true")
    site.run("remove")
    assert "eth1 192.0.2.11/24" in site.lines("m1")


@pytest.mark.soak
def test_a_file_for_many_links_dhcp_and_rails_with_only_a_name(site):
    """m1 serves DHCP, with another MTU for the taking, from a file that matches both rails."""
    site.on(
        "m1",
        """rm /etc/netplan/* /run/systemd/network/*; cd /etc/systemd/network; mkdir 50-all.network.d
        printf '[Match]\\nName=eth1 eth2\\n[Network]\\nAddress=0.0.0.0/24\\n' > 50-all.network
        printf '[Network]\\nDHCPServer=yes\\n[DHCPServer]\\nEmitRouter=no\\nSendOption=26:uint16:1400\\n' \\
            > 50-all.network.d/dhcp.conf
        ip address flush eth1; systemctl restart systemd-networkd; sleep 2""",
    )
    site.on("m2", "nmcli connection modify site ipv4.method auto ipv4.addresses '' ipv4.routes ''")
    site.on("m2", "nmcli connection up site; nmcli device connect eth2")
    for host in site.compute.values():
        host["rdma_rails"][1] = "eth2"
    site.each(lambda host: site.on(host, WATCH))
    site.run("main", "apply")
    assert site.each(lambda host: site.on(host, LOSSES)) == {"m1": "", "m2": ""}
    site.wanted = site.each(site.lines)
    for lines in site.wanted.values():
        assert {"eth1 UP mtu 4200", "eth2 UP mtu 4200"} <= lines
        assert len([line for line in lines if re.match(r"eth[12] \d", line)]) == 3
    survives(site, "m2", "systemctl restart NetworkManager; nm-online -sq", "nmcli connection up site")
    survives(site, "m2", "nmcli device disconnect eth2; nmcli device connect eth2")

    def ours(host="m1"):
        return {line for line in site.lines(host) if "10.78." in line or "mtu" in line}

    before = ours()
    site.on("m1", "systemctl stop rdma-launch-links.path; systemctl restart systemd-networkd; sleep 2")
    assert ours() == before and "eth1" in site.on("m1", "networkctl status eth1 | grep 'Network File'")
    assert "Offered DHCP leases" in site.on("m1", "networkctl status eth1")
    assert site.run("plan")["m1"][0]["pending"] == []
    # None of the site's files is newer than networkd, so it is told to forget the old address.
    site.compute["m1"]["rdma_rails"][0]["address"] = "10.78.0.21/24"
    assert site.run("apply")["m1"][0]["notes"] == []
    site.on("m1", "systemctl stop rdma-launch-links.path; networkctl reconfigure eth1; sleep 2")
    assert "eth1 10.78.0.21/24" in ours() and "eth1 10.78.0.11/24" not in ours()
    # An edit that the site has not applied must not be applied by us.
    site.on("m1", "printf '[Match]\\nName=eth0\\n[Link]\\nMTUBytes=1300\\n' > /etc/systemd/network/10-eth0.network")
    (note,) = site.run("remove")["m1"][0]["notes"]
    assert "networkctl reload" in note and "eth0 UP mtu 1500" in ours()
    assert site.on("m1", "find /etc/systemd/network -name '*rdma-launch*'") == ""


@pytest.mark.soak
def test_vlans_and_soft_roce_on_guests():
    with Machines.temporary("guests", 2) as machines:
        site = prepared(machines)
        for host in site.compute.values():
            for rail in host["rdma_rails"]:
                rail["vlan"] = 7
        site.each(lambda host: site.on(host, "echo rdma_rxe > /etc/modules-load.d/site.conf; modprobe rdma_rxe"))
        assert [it[-1]["pending"] for it in site.run("main", "apply", "plan").values()] == [[], []]
        site.wanted = site.each(site.lines)
        assert {"eth1.7 10.78.0.11/24", "eth2.7 UP mtu 4200", "eth1 192.0.2.11/24"} <= site.wanted["m1"]
        # Without the unit, which udev would start.
        site.on("m1", "systemctl mask --runtime rdma-launch-rails; systemctl stop rdma-launch-links.path")
        survives(site, "m1", "netplan apply", "systemctl restart systemd-networkd", "networkctl reconfigure eth1")
        survives(site, "m2", "systemctl restart NetworkManager; nm-online -sq", "nmcli connection up site")
        site.each(machines.reboot)
        for host in site.compute:
            site.holds(host, site.wanted[host])
        site.run("remove")
        for host in site.compute:
            site.holds(host, site.found[host])
            assert (site.on(host, "rdma link"), site.lines(host, FILES)) == ("", site.found_files[host])
