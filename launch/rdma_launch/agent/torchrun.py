"""torchrun, in a process of its own, ending as its first failed rank did. Usage: PROGRAM [ARGUMENT...]."""

from __future__ import annotations

import sys

from rdma_launch.util.processes import shell_exit_code


def main() -> None:
    """Run the program under torchrun, and exit with the code of its first failed rank."""
    try:
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    except ImportError as error:
        sys.exit(f"{sys.executable} cannot import torch ({error}). Set `python` to an environment that has it.")
    # The options come from the PET_* variables. torchrun's parser would take some of the program's for its own.
    options = run.parse_args(["--no_python", "program"])
    options.training_script, *options.training_script_args = sys.argv[1:]
    try:
        run.run(options)
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        print(f"rank {rank} was the first to fail on this node, with code {failure.exitcode}", file=sys.stderr)
        sys.exit(shell_exit_code(failure.exitcode) or 1)
    except SignalException as stopped:
        sys.exit(128 + stopped.sigval)  # Its traceback would pass for this node's own failure.
    except (FileNotFoundError, PermissionError) as error:
        print(f"cannot run {sys.argv[1]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
