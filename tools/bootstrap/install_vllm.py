"""Usage: PYTHONPATH=tools .venv/bin/python -m bootstrap.install_vllm FOLDER

Builds an environment in which vLLM's official wheel runs on the CPU, under the Ray that VERL pins. It lies over the one
that runs this, and has its torch and VERL. vLLM needs an older NumPy and FastAPI, so the two cannot be one.
"""

import re
import sys
from importlib import metadata
from pathlib import Path

from bootstrap.layer import make_layer, pip_install, site_packages

# The versions in VERL's lock file.
VLLM, RAY = "vllm==0.24.0", "ray[default]==2.55.1"
PLUGIN = Path(__file__).resolve().parents[1] / "vllm_cpu"

# vLLM imports these two everywhere, and what they depend on brings CUDA.
_WITHOUT_DEPENDENCIES = ("xgrammar==0.2.9", "apache-tvm-ffi==0.1.16")
_FOR_GPUS = re.compile(
    r"torch|flashinfer|nvidia|tilelang|fastsafetensors|tokenspeed|[\w-]+-kernels|xgrammar|apache-tvm"
)
_HELD = ("torch", "transformers")


def main(folder: Path) -> None:
    print("Installing vLLM: about 1.5 GB and some minutes, once.", file=sys.stderr)
    python = make_layer(folder, ["--no-deps", VLLM, *_WITHOUT_DEPENDENCIES])
    (vllm,) = metadata.distributions(name="vllm", path=[str(site_packages(folder))])
    needed = [it for it in vllm.requires or [] if "extra ==" not in it and not _FOR_GPUS.match(it)]
    held = [f"{name}=={metadata.version(name)}" for name in _HELD]
    pip_install(python, [RAY, *held, *needed, "--editable", str(PLUGIN)])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
