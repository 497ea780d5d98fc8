"""Reads the source of VERL and of a job's program without running it, so neither torch nor the user's code loads."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import importlib.util
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class HydraMain:
    """Describes the `hydra.main` of a program: the file that has it, and the config that it names."""

    file: Path
    config_folder: Path | None
    config_name: str | None


class Source:
    """Finds and reads the modules that this Python would import, with `first` ahead of its own path."""

    def __init__(self, first: Sequence[str] = ()) -> None:
        self._first = list(first)

    def find(self, module: str) -> Path | None:
        """Return a module's file, or a package's folder."""
        top, *below = module.split(".")
        places = self._top_level(top)
        for name in below:
            inside = [place / name for place in places]
            regular = [it for it in inside if (it / "__init__.py").is_file()]
            files = [file for it in inside if (file := it.with_name(f"{name}.py")).is_file()]
            places = regular[:1] or files[:1] or [it for it in inside if it.is_dir()]
        return next(iter(places), None)

    def file(self, module: str, in_a_package: str = "__init__.py") -> Path | None:
        """Return a module's file, or for a package the file `in_a_package` inside it."""
        found = self.find(module)
        found = found / in_a_package if found and found.is_dir() else found
        return found if found and found.is_file() else None

    def text(self, module: str) -> str:
        """Return a module's source, which is empty if there is no such module."""
        return text_of(self.file(module))

    def definition(self, module: str, name: str) -> tuple[str, str] | None:
        """Return the signature and the text of a function, a class or a `Class.method`, if the module defines it."""
        file = self.file(module)
        node: ast.AST | None = _parse(file)
        for part in name.split("."):
            named = [it for it in getattr(node, "body", ()) if isinstance(it, (*_FUNCTIONS, ast.ClassDef))]
            node = next((it for it in reversed(named) if it.name == part), None)
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            return None
        lines = text_of(file).split("\n")[node.lineno - 1 : node.end_lineno]
        return _signature(node) if isinstance(node, _FUNCTIONS) else "", "\n".join(lines)

    def hydra_main(self, file: Path, package: str = "") -> HydraMain | None:
        """Find the program's one `hydra.main`: in its file, or on a function that it imports and calls."""
        found = list(_hydra_mains(file))
        if not found:
            for module, name in _imported_and_called(file, package):
                if other := self.file(module):
                    found += _hydra_mains(other, name)
        return found[0] if len(set(found)) == 1 else None

    def _top_level(self, name: str) -> list[Path]:
        spec = importlib.machinery.PathFinder.find_spec(name, self._first)
        portions = list(spec.submodule_search_locations or ()) if spec and not spec.origin else []
        if not (spec and spec.origin):
            # A folder without `__init__.py` yields to a real package further on. Finding a top level imports nothing.
            spec = importlib.util.find_spec(name) if name.isidentifier() else None
        if spec and spec.origin:
            return [Path(it) for it in spec.submodule_search_locations or [spec.origin]]
        return [Path(it) for it in (*portions, *(spec.submodule_search_locations or () if spec else ()))]


@functools.cache
def text_of(file: Path | None) -> str:
    """Return a file's text, which is empty if the file cannot be read."""
    try:
        return file.read_text("utf-8-sig", "replace") if file else ""
    except OSError:
        return ""


@functools.cache
def _parse(file: Path | None) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text_of(file))
    except (SyntaxError, ValueError, RecursionError):
        return ast.parse("")


def _signature(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    given = function.args
    names = [it.arg for it in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    names += [stars for stars, it in (("*", given.vararg), ("**", given.kwarg)) if it]
    return ("async " if isinstance(function, ast.AsyncFunctionDef) else "") + f"({', '.join(names)})"


def _imported_names(tree: ast.Module, package: str) -> dict[str, str]:
    """Map each name that an import binds to the dotted name of what it stands for."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update({alias.asname: alias.name for alias in node.names if alias.asname})
        elif isinstance(node, ast.ImportFrom):
            own = package.split(".")
            above = [*(own[: len(own) - node.level + 1] if node.level else []), node.module]
            for alias in node.names:
                names[alias.asname or alias.name] = ".".join(filter(None, [*above, alias.name]))
    return names


def _calls(node: ast.AST, names: dict[str, str]) -> Iterator[tuple[str, ast.Call]]:
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and re.fullmatch(r"[\w.]+", called := ast.unparse(call.func)):
            first, dot, rest = called.partition(".")
            yield names.get(first, first) + dot + rest, call


def _imported_and_called(file: Path, package: str) -> Iterator[tuple[str, str]]:
    tree = _parse(file)
    for called, call in _calls(tree, _imported_names(tree, package)):
        module, _, name = called.rpartition(".")
        if module and not call.args and not call.keywords:
            yield module, name


def _hydra_mains(file: Path, on_function: str | None = None) -> Iterator[HydraMain]:
    """Yield the file's calls of `hydra.main`. One whose config is worked out as the program runs names none."""
    if "hydra" not in text_of(file):
        return
    tree = _parse(file)
    scopes: list[ast.AST] = [tree]
    if on_function:
        functions = (it for it in tree.body if isinstance(it, _FUNCTIONS) and it.name == on_function)
        scopes = [decorator for function in functions for decorator in function.decorator_list]
    for called, call in (it for scope in scopes for it in _calls(scope, _imported_names(tree, ""))):
        if called == "hydra.main":
            given = dict(zip(("config_path", "config_name"), call.args))
            given.update({str(it.arg): it.value for it in call.keywords})
            path, name = (_plain_text(given.get(key)) for key in ("config_path", "config_name"))
            known = path is not None and "://" not in path
            yield HydraMain(file, file.resolve().parent / str(path) if known else None, name)


def _plain_text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
