"""A CPU platform, a transformers rollout, recovery and fast rewards for unmodified VERL.

This module imports nothing of VERL: an actor that imports the package first would re-enter it half-built.
VERL loads `register` through VERL_USE_EXTERNAL_MODULES.
"""

ROLLOUT_NAME = "transformers"
SAVE_ON_REQUEST_MODULE = "rdma_launch.verl_plugin.save_on_request"
RESUMING_MODULE = "rdma_launch.verl_plugin.resuming"
ENTRY_CLASS = "rdma_launch.verl_plugin.entry.Entry"
# A file that appears when the program should save and stop.
STOP_VARIABLE = "RDMA_LAUNCH_STOP_FILE"
