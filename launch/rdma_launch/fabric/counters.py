"""A port's traffic and error counters. They count every user of the port."""

from __future__ import annotations

from pathlib import Path

from ..util.files import read_count

# port_*_data count words of four bytes. EFA has bytes, and Soft-RoCE only packets.
_TRAFFIC = {
    "counters/port_xmit_data": ("sent_bytes", 4),
    "counters/port_rcv_data": ("received_bytes", 4),
    "hw_counters/tx_bytes": ("sent_bytes", 1),
    "hw_counters/rx_bytes": ("received_bytes", 1),
    "hw_counters/sent_pkts": ("sent_packets", 1),
    "hw_counters/rcvd_pkts": ("received_packets", 1),
}
_INTERFACE_TRAFFIC = {"statistics/tx_bytes": ("sent_bytes", 1), "statistics/rx_bytes": ("received_bytes", 1)}
# By the folder that each is in.
_ERRORS = {
    "counters": ("link_downed", "symbol_error", "link_error_recovery", "port_rcv_errors", "port_xmit_discards"),
    "hw_counters": ("local_ack_timeout_err", "packet_seq_err", "out_of_sequence", "out_of_buffer"),
}


def port_folder(root: Path, port: str) -> Path:
    """Return the sysfs folder of a port such as `mlx5_0:1`."""
    device, _, number = port.rpartition(":")
    return root / "sys/class/infiniband" / device / "ports" / number


def read_counters(root: Path, port: str) -> dict[str, int]:
    """Return those of the traffic and error counters that the port's device has."""
    errors = {f"{folder}/{name}": (name, 1) for folder, names in _ERRORS.items() for name in names}
    return _read(port_folder(root, port), {**_TRAFFIC, **errors})


def read_counter(root: Path, port: str, name: str) -> int | None:
    """Return one counter by the driver's name for it, from whichever folder the driver keeps it in."""
    counts = (read_count(port_folder(root, port) / group / name) for group in ("counters", "hw_counters"))
    return next((count for count in counts if count is not None), None)


def read_traffic(root: Path, port: str) -> dict[str, int]:
    """Return the bytes that a port has sent and received, or on Soft-RoCE the packets."""
    return _read(port_folder(root, port), _TRAFFIC)


def read_interface_traffic(root: Path, interface: str) -> dict[str, int]:
    """Return the bytes that an IP interface has sent and received."""
    return _read(root / "sys/class/net" / interface, _INTERFACE_TRAFFIC)


def _read(folder: Path, files: dict[str, tuple[str, int]]) -> dict[str, int]:
    counts = {file: read_count(folder / file) for file in files}
    return {files[file][0]: count * files[file][1] for file, count in counts.items() if count is not None}
