"""Reads the job's program for what it does before its imports, which would come too late for preloaded libraries.

Workers import the program's modules too, so this decides for every process. None of the program is run.
"""

from __future__ import annotations

import ast
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from rdma_launch.agent.preload.imports import Imported
from rdma_launch.agent.preload.request import shadowing_entry, why_too_late

_SETS_ONE = re.compile(r"(os\.)?(environ\.(setdefault|pop)|putenv|unsetenv)")
_SETS_ANY = re.compile(r"(os\.)?environ\.(update|clear)|(\w+\.)?load_dotenv")


def why_unfit(program: str, imported: Imported) -> str | None:
    """Say why the program needs a fresh Python, if it does. `program` is a file or a module's name."""
    try:
        return next(_Reader(program, imported).reasons(), None)
    except (OSError, SyntaxError, ValueError, ImportError, RecursionError) as error:
        return f"{program} cannot be read ({error})"


class _Reader:
    """Follows the program's statements in order, into its own modules and functions."""

    def __init__(self, program: str, imported: Imported) -> None:
        self._program, self._imported = program, imported
        self._is_file = program.endswith(".py")
        self._folder = os.path.dirname(os.path.realpath(program)) if self._is_file else os.getcwd()
        self._read: set[str] = set()
        self._functions: dict[str, tuple[ast.FunctionDef, str, str]] = {}
        # From then on a fresh Python has torch and transformers too.
        self._has_verl = False

    def reasons(self) -> Iterator[str]:
        """Yield each thing that the program does which would come too late after preloading."""
        if not self._is_file:
            yield from self._import(f"{self._program}.__main__")  # A package runs that, and a module has none.
            return
        if entry := shadowing_entry(self._folder):
            yield f"{entry} beside {self._program} takes the place of a preloaded module"
        yield from self._file(self._program, "")

    def _import(self, module: str) -> Iterator[str]:
        top = module.partition(".")[0]
        self._has_verl |= top == "verl"
        if top in sys.modules:
            return
        for name, file in _sources(module, self._folder):
            beside = file.startswith(os.path.join(self._folder, top))
            own = beside or (top == self._program.partition(".")[0] and not self._is_file)
            if name.removesuffix(".__main__") == self._program or (own and top != "verl"):
                yield from self._file(file, name if file.endswith("__init__.py") else name.rpartition(".")[0])

    def _file(self, file: str, package: str) -> Iterator[str]:
        if file not in self._read:
            self._read.add(file)
            yield from self._follow(ast.parse(Path(file).read_bytes(), file), file, package)

    def _follow(self, node: ast.AST, file: str, package: str) -> Iterator[str]:
        if isinstance(node, ast.FunctionDef):
            self._functions[node.name] = node, file, package
        elif isinstance(node, ast.Import):
            for alias in node.names:
                yield from self._import(alias.name)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield from self._import(f"{module}.{alias.name}")
        elif not isinstance(node, (ast.AsyncFunctionDef, ast.Lambda)):
            if change := self._change_by(node):
                yield f"{os.path.basename(file)}:{getattr(node, 'lineno', 1)} {change}"
            for inner in ast.iter_child_nodes(node):
                yield from self._follow(inner, file, package)
            if isinstance(node, ast.Call) and not self._has_verl:
                yield from self._call(ast.unparse(node.func).rpartition(".")[2])

    def _call(self, name: str) -> Iterator[str]:
        if name in self._functions:
            function, file, package = self._functions.pop(name)
            for statement in function.body:
                yield from self._follow(statement, file, package)

    def _change_by(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return self._setting(node.slice) if ast.unparse(node.value) in ("os.environ", "environ") else None
        if not isinstance(node, ast.Call):
            return None
        called = ast.unparse(node.func)
        if _SETS_ONE.fullmatch(called) and node.args:
            return self._setting(node.args[0])
        if called == "sys.path.insert" and not self._has_verl:
            return "changes where the libraries are found"
        return self._setting(node) if _SETS_ANY.fullmatch(called) else None

    def _setting(self, name: ast.AST) -> str | None:
        if not (isinstance(name, ast.Constant) and isinstance(name.value, str)):
            return None if self._has_verl else "sets variables that a library may read as it loads"
        if self._has_verl and name.value not in self._imported.read_by:
            return None
        why = why_too_late(name.value, None, self._imported)
        return f"sets {name.value}, {why}" if why else None


def _sources(module: str, folder: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each package above a module, and of the module, without importing any."""
    top, *rest = module.split(".")
    sys.path.insert(0, folder)
    try:
        spec = importlib.util.find_spec(top)
    finally:
        del sys.path[0]
    name = top
    while spec:
        if spec.origin and spec.origin.endswith(".py"):
            yield name, spec.origin
        if not rest or not spec.submodule_search_locations:
            return
        name = f"{name}.{rest[0]}"
        # By its last name alone, or the finder would look for a namespace package's parent among the imported.
        spec = PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations))
