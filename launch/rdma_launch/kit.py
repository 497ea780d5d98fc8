"""The copy of this package that travels with a run, and running its modules as processes of their own."""

from __future__ import annotations

import io
import json
import zipfile
from pathlib import Path
from typing import Any

from rdma_launch.util import strict_json

_MAIN = """\
import sys
if sys.version_info < (3, 9):
    sys.exit("%s is older than Python 3.9. Set `python` in the job file." % sys.executable)
from rdma_launch.supervisor.main import main
sys.exit(main(sys.argv[1:]))
"""
_NOT_FOR_JOBS = ("cli", "collector.py", "from_script", "host", "job", "recipes", "report")

# The agent's code arrives on standard input, so no node waits for a shared file to show.
BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); import json, tempfile; "
    "read = sys.stdin.buffer; size, config = json.loads(read.readline()); "
    "file = tempfile.TemporaryFile(); file.write(read.read(size)); file.flush(); "
    "kit = '/proc/self/fd/%d' % file.fileno(); sys.path.insert(0, kit); "
    "from rdma_launch.agent.keeper import main; sys.exit(main(config, kit))"
)


_RESULT_MARK = "rdma-launch-result "


def build_kit() -> bytes:
    """Return the zip file of all that runs on nodes. Python runs it as the supervisor."""
    package = Path(__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", _MAIN)
        for source in sorted(package.rglob("*.py")):
            inside = source.relative_to(package)
            if inside.parts[0] not in _NOT_FOR_JOBS:
                archive.writestr(f"rdma_launch/{inside}", source.read_bytes())
    return buffer.getvalue()


def helper_command(python: str, kit: Path, module: str, bare: bool = False) -> list[str]:
    """Runs one of our modules without putting the kit on the job's PYTHONPATH, or the job's folder on ours.

    A bare helper needs the standard library only, and starts sooner.
    """
    # Only our package is taken from that folder, which for the launcher is its own site-packages.
    load = f"sys.path.insert(0, {str(kit)!a}); import rdma_launch; del sys.path[0]"
    code = f"import sys; sys.path[:] = filter(None, sys.path); {load}; from {module} import main; main()"
    return [python, *(["-I", "-S"] if bare else []), "-c", code]


def print_result(result: object) -> None:
    """Hand back the result of one of the kit's own programs, as one marked line of JSON in its output."""
    print(_RESULT_MARK + strict_json.dumps(result))


def result_in(output: str) -> Any:
    """Return the last result in a program's output, or None if there is none, or only a part has arrived."""
    _, mark, rest = output.rpartition(_RESULT_MARK)
    try:
        return json.loads(rest.partition("\n")[0]) if mark else None
    except ValueError:
        return None
