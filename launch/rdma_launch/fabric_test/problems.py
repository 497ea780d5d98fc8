"""What can be wrong with a link: how it shows, and what fixes it."""

from __future__ import annotations

from rdma_launch.fabric.facts import JOB_PORTS

SLOW, HIGH_LATENCY = "slow", "high-latency"
UNREACHABLE, TCP_BLOCKED, PATH_MTU = "rail-unreachable", "tcp-blocked", "path-mtu"
NO_ROCE, NO_RDMA, STALLS, NO_ANSWER = "udp-4791-blocked", "rdma-unreachable", "transfer-stalls", "no-answer"

SYMPTOMS = {
    SLOW: "is slow",
    HIGH_LATENCY: "has a high latency",
    UNREACHABLE: "carries nothing",
    TCP_BLOCKED: "takes no TCP connection, which the tools and NCCL need for their set-up",
    PATH_MTU: "carries small packets, but drops those of the full MTU",
    NO_ROCE: "answers ping, but carries no RDMA: most likely UDP 4791 is dropped",
    NO_RDMA: "carries no RDMA",
    STALLS: "carries small messages, but stalls on large ones",
    NO_ANSWER: "could not be tested",
}
FIXES = {
    SLOW: "Check the cable, the card's PCIe width (lspci -vv), and the switch port's errors, PFC and ECN.",
    HIGH_LATENCY: "Check the route, and the host's load and power saving.",
    UNREACHABLE: "Check the cable, the switch port, the VLAN and the routes.",
    TCP_BLOCKED: f"Open TCP {JOB_PORTS} between the nodes; `site.yml` does.",
    PATH_MTU: "Allow the interfaces' MTU on every switch port and router of the path.",
    NO_ROCE: "Allow UDP 4791 in the switches' ACLs and the hosts' firewalls. Then check the GID index.",
    NO_RDMA: "Check that both ports are in one subnet and partition (iblinkinfo), or the GID index on RoCE.",
    STALLS: "Check the MTU and PFC on the path, and the ports' error counters.",
    NO_ANSWER: "See dmesg there: a tool may be stuck in the driver.",
}
