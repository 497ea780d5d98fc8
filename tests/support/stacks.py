"""Environments with other versions than the tests' own. Each is built once, in build/stacks."""

from bootstrap.layer import layer_with
from support.places import ROOT, unavailable

VLLM_ENVIRONMENT = ROOT / ".venv-vllm"
WITH_VLLM = ("verl.actor_rollout_ref.rollout.name=vllm", "verl.actor_rollout_ref.rollout.calculate_log_probs=true")


def python_with(*pins, no_deps=False):
    """A Python that has these packages in place of the tests' own."""
    return str(layer_with(pins, no_deps))


def vllm_python(*pins, no_deps=False):
    """The Python of `make setup-vllm`, or one that has these packages too."""
    if not (VLLM_ENVIRONMENT / ".vllm").exists():
        unavailable("vLLM is not installed: run `make setup-vllm`")
    if not pins:
        return str(VLLM_ENVIRONMENT / "bin/python")
    return str(layer_with(pins, no_deps, VLLM_ENVIRONMENT))


def assert_every_sync_arrived(run):
    """vLLM starts from dummy weights and loses them at each sleep, so it agrees with the trainer only after a sync."""
    differences = [step["verl"]["training/rollout_probs_diff_max"] for step in run.metrics]
    assert differences and max(differences) < 1e-3
