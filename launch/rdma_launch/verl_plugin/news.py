"""What the plug-in tells the agent on its node."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from rdma_launch.util.files import append_file
from rdma_launch.verl_plugin import EVENTS_VARIABLE


def tell(**news: Any) -> None:
    append_file(Path(os.environ[EVENTS_VARIABLE]), json.dumps(news).encode() + b"\n")
