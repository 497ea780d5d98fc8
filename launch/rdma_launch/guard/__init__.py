"""Holds what acts inside every Python of a job: the keys on VERL's ZMQ sockets, and the hooks on Mooncake and NIXL.

TransferQueue's actors never import VERL, so no plug-in reaches them. This folder goes first on the job's PYTHONPATH
instead, and Python itself loads `sitecustomize` in every process. No file here imports the kit.
"""

FOLDER = "rdma_launch/guard"
SWITCH_VARIABLE = "RDMA_LAUNCH_ZMQ_GUARD"
