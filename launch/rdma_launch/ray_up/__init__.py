"""A job on machines that `ray up` starts, with no Slurm: the agent's probe and the supervisor's decisions, reused."""

# Where `ray up` leaves the cluster file on each machine.
RAY_CONFIG = "~/ray_bootstrap_config.yaml"
# Beside the plan. The head makes it where Ray has no token, and Ray copies it to the workers.
KEY_FILE = "key"
