"""A CPU platform and a transformers rollout for unmodified VERL.

This module imports nothing of VERL: an actor that imports the package first would re-enter it half-built.
VERL loads `register` through VERL_USE_EXTERNAL_MODULES.
"""

ROLLOUT_NAME = "transformers"
