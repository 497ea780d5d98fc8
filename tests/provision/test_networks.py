"""Who may reach the cluster's services, and the chains that hold them in iptables's tables."""

import random
from ipaddress import IPv4Address, IPv4Network

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.firewalls import sections
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.host import Host
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.monitoring import (
    grafana_visitors,
    monitoring_openings,
    prometheus_address,
    scrapers,
)
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.networks import clients_of, networks
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.variables import read_settings

from rdma_launch.host.nftables import address_tree
from support.surveys import facts


def settings(**variables):
    return read_settings({"rdma_fabric": "roce", **variables})[0]


def member(number, interfaces=None, group="compute", **variables):
    found = facts(number)
    for name, addresses in (interfaces or {}).items():
        found["interfaces"][name] = {"addresses": addresses, "lower": [], "mellanox": False}
    return Host(f"gpu{number:02}", settings(**variables), [group]).member(found)


def hosts(found):
    return [it.removesuffix("/32") for it in found]


def test_a_member_counts_with_every_address_that_its_traffic_can_come_from():
    interfaces = {
        "lo": ["127.0.0.1/8", "10.255.0.1/32"],
        "eth0": ["10.0.0.1/24", "10.0.0.201/24"],
        "ens1": ["10.1.0.1/24"],
        "storage": ["128.1.2.3/16"],
        "dummy0": ["10.3.0.1/32"],
        "docker0": ["172.17.0.1/16"],
        "enx1": ["169.254.0.2/24"],
    }
    one = member(
        1, interfaces, rdma_rails=[{"interface": "ens1", "address": "10.2.0.1/24"}], runtime_interface="dummy0"
    )
    own = ["10.0.0.1", "10.0.0.201", "10.1.0.1", "10.2.0.1", "10.3.0.1", "10.255.0.1", "128.1.2.3"]
    assert hosts(networks({"a": one}, [])) == own
    assert hosts(networks({"a": one}, ["10.0.0.0/24"])) == ["10.0.0.0/24", *own[2:]]


def test_a_member_that_release_0_1_0_stored_keeps_its_private_subnets_until_it_is_read_again():
    stored = {"address": "10.0.0.2", "addresses": ["10.0.0.2/24", "128.1.2.3/16"]}
    members = {"a": member(1), "b": stored}
    assert hosts(networks(members, [])) == ["10.0.0.0/24", "128.1.2.3"]
    assert clients_of(members, "a", []) == ["10.0.0.0/24"]
    assert hosts(networks({**members, "b": member(2)}, [])) == ["10.0.0.1", "10.0.0.2"]


def test_the_controller_serves_only_the_addresses_that_call_it():
    rails = [{"interface": "ens1", "address": "10.1.0.3/24"}]
    members = {
        "head": member(1),
        "secondary": member(3, {"eth0": ["10.0.0.103/24", "10.0.0.3/24"]}, rdma_rails=rails),
        "routed": member(
            5, {"eth0": ["10.5.0.5/24"], "ib0": ["10.6.0.5/24"], "ib1": ["10.7.0.5/24"]}, rdma_address="10.6.0.5"
        ),
    }
    assert hosts(clients_of(members, "head", [])) == ["10.0.0.1", "10.0.0.3", "10.0.0.103", "10.5.0.5", "10.6.0.5"]
    assert clients_of(members, "head", ["10.0.0.0/8"]) == ["10.0.0.0/8"]


def test_monitoring_is_closed_until_the_inventory_opens_it_and_no_unit_grows_with_the_members():
    few = {"head": member(1, group="controller"), "a": member(3)}
    many = {**few, **{f"n{it}": member(it) for it in range(5, 200, 2)}}
    closed, opened = (settings(monitoring_enabled=True, monitoring_networks=it) for it in ([], ["10.9.0.7"]))
    assert [prometheus_address(few["head"], it) for it in (closed, opened)] == ["127.0.0.1", "10.0.0.1"]
    assert monitoring_openings(many, "head", closed) == {"tcp/9100": ["10.0.0.1/32"], "tcp/9090": [], "tcp/3000": []}
    assert monitoring_openings(many, "head", opened)["tcp/9090"] == ["10.9.0.7/32"]
    assert monitoring_openings(many, "a", opened) == {"tcp/9100": ["10.0.0.1/32", "10.9.0.7/32"]}
    assert grafana_visitors(few, "head", closed) == grafana_visitors(many, "head", closed) == ["10.0.0.0/24"]


def test_a_sites_own_prometheus_keeps_its_reach_until_it_is_named():
    members = {"head": member(1, group="controller"), "a": member(3)}
    own = {"monitoring_enabled": True, "prometheus_enabled": False}
    assert scrapers(members, settings(**own)) == ["10.0.0.0/24"]
    assert hosts(scrapers(members, settings(**own, monitoring_networks=["10.0.0.9"]))) == ["10.0.0.1", "10.0.0.9"]


def walk(chains, name, address):
    """Return whether the chain accepts the address, how many rules it tried, and how deep it jumped."""
    tried = depth = 0
    for match, verdict in chains[name]:
        tried, right = tried + 1, match["match"]["right"]
        if address in IPv4Network(right if isinstance(right, str) else tuple(right["prefix"].values())):
            if "accept" in verdict:
                return True, tried, depth
            accepted, below, depth = walk(chains, verdict["jump"]["target"], address)
            tried, depth = tried + below, depth + 1
            if accepted:
                return True, tried, depth
    return False, tried, depth


@pytest.mark.parametrize("seed", range(8))
def test_the_tree_accepts_exactly_its_networks_in_few_steps(seed):
    chance = random.Random(seed)
    spread = [chance.randrange(6, 25) for _ in range(chance.choice([1, 40, 1500]))]
    given = [IPv4Network((10 << 24 | chance.getrandbits(it), chance.choice([32] * 9 + [29])), False) for it in spread]
    root, chains = address_tree(tuple(map(str, given)), "saddr")
    inside = {address for it in given for address in it}
    for network in chance.choices(given, k=100):
        address = IPv4Address(int(network.network_address) + chance.randrange(-2, 10))
        accepted, tried, depth = walk(chains, root, address)
        # The kernel allows 16 jumps.
        assert accepted == (address in inside) and tried <= 120 and depth <= 10


@pytest.mark.parametrize("seed", range(8))
def test_firewallds_listing_is_split_by_zone(seed):
    chance = random.Random(seed)
    lines = ["target: default", "ports: 22/tcp 80/tcp", "rich rules:", 'rule priority="-4791" accept']
    zones = {f"zone-{it}": chance.choices(lines, k=chance.randrange(5)) for it in range(chance.randrange(1, 6))}
    listing = "\n".join(
        name
        + chance.choice(["", " (active)", " (default, active)"])
        + "\n"
        + "".join(chance.choice(["  ", "\t"]) + it + "\n" for it in body)
        for name, body in zones.items()
    )
    assert sections(listing) == zones
