"""What the survey might find on a host."""

NO_SLURM = {
    **dict.fromkeys(["slurmd", "slurmctld", "busy", "ours"], False),
    **dict.fromkeys(["release", "conf_checksum", "key"]),
    "environment": {},
}


def facts(number=1, system=None, slurm=None, **changes):
    def interface(*addresses):
        return {"addresses": list(addresses), "lower": [], "mellanox": False}

    return {
        "system": {
            "distribution": "debian",
            "version": "12",
            "kernel": "6.1.0-9",
            "architecture": "x86_64",
            **(system or {}),
        },
        "names": [f"gpu{number:02}"],
        "address": f"10.0.0.{number}",
        "interfaces": {"eth0": interface(f"10.0.0.{number}/24"), "ens1": interface(), "ens2": interface()},
        "management": ["eth0"],
        "rail_interfaces": [],
        "cards_without_interface": 0,
        "hardware": {"sockets": 2, "cores_per_socket": 8, "threads_per_core": 2, "memory_mib": 128000},
        "gpus": 8,
        "gpu_driver": None,
        "ofed": False,
        "slurm": {**NO_SLURM, **(slurm or {})},
        "gpu_layout": [{"type": None, "cores": None}] * 8,
        "kept_qos": {},
        "kernel_device_names": False,
        "conflicts": [],
        "jobs_rely_on": [],
        "account_conflicts": {},
        "listening_ports": [22],
        "monitoring_in_place": [],
        "foreign_grafana": False,
        "shared_folder": None,
        **changes,
    }
