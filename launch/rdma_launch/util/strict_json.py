"""Strict JSON both ways: writing what any parser reads, and reading it into typed values."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, NoReturn, TypeVar, Union, cast, get_args, get_origin

_Value = TypeVar("_Value")
_Decoder = Callable[[Any], Any]
# Declares a type that `decode` takes on trust. Any other annotation is a test that the value must pass.
Unchecked = Annotated[_Value, None]


def dumps(value: Any, **options: Any) -> str:
    """Return what `json.dumps` does, but with null for NaN and the infinities, which JSON does not have."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        finite = json.loads(json.dumps(value, **options), parse_constant=lambda _: None)
        return json.dumps(finite, **options)


class Misfit(ValueError):
    """A value does not have its declared type. `path` leads to it, as in `attempts[0].head`."""

    def __init__(self, path: str = "") -> None:
        super().__init__(f"`{path.lstrip('.')}` has a value of the wrong type")
        self.path = path


def decode(kind: type[_Value], value: Any) -> _Value:
    """Return JSON's values as this type, or raise Misfit. pydantic would do that, but nodes do not have it.

    A dataclass ignores keys that it does not declare. A TypedDict keeps them, and may lack any of its own.
    """
    return cast(_Value, _decoder(cast(Any, kind))(value))


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    """Return the type of each field of a dataclass or a TypedDict."""
    names = {**vars(builtins), **vars(sys.modules[kind.__module__])}

    def evaluate(node: Any) -> Any:
        if isinstance(node, ast.BinOp):  # Python 3.9 cannot evaluate `X | None` by itself.
            return Union[evaluate(node.left), evaluate(node.right)]
        if isinstance(node, ast.Subscript):
            return evaluate(node.value)[evaluate(node.slice)]
        if isinstance(node, ast.Tuple):
            return tuple(map(evaluate, node.elts))
        return node.value if isinstance(node, ast.Constant) else names[node.id]

    if dataclasses.is_dataclass(kind):
        texts = {field.name: str(field.type) for field in dataclasses.fields(kind)}
    else:
        texts = {name: reference.__forward_arg__ for name, reference in kind.__annotations__.items()}
    return {name: evaluate(ast.parse(text, mode="eval").body) for name, text in texts.items()}


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any or (origin is Annotated and inner[1] is None):
        return lambda value: value
    if origin is Union:
        present = _decoder(inner[0])
        return lambda value: None if value is None else present(value)
    if origin is Literal:
        return lambda value: value if value in inner else _refuse()
    if origin is Annotated:
        return lambda value: value if inner[1](_decoder(inner[0])(value)) else _refuse()
    if origin is tuple and inner[-1] is not ...:
        items = list(map(_decoder, inner))
        return lambda value: _tuple_of(items, _items(value))
    if origin in (list, tuple):
        item = _decoder(inner[0])
        return lambda value: origin(_at(f"[{n}]", item, it) for n, it in enumerate(_items(value)))
    if origin is dict:
        item = _decoder(inner[1])
        return lambda value: {key: _at(f".{key}", item, it) for key, it in _of_type(dict, value).items()}
    if dataclasses.is_dataclass(kind) or issubclass(kind, dict):
        return functools.partial(_object_of, kind, {name: _decoder(it) for name, it in field_types(kind).items()})
    if kind is bytes:
        return lambda value: _of_type(str, value).encode("latin-1")
    if kind is float:
        return lambda value: value if type(value) is int else _of_type(float, value)
    return functools.partial(_of_type, kind)


def _object_of(kind: Any, fields: dict[str, _Decoder], value: Any) -> Any:
    known = {key: _at(f".{key}", fields[key], it) for key, it in _of_type(dict, value).items() if key in fields}
    try:
        return {**value, **known} if issubclass(kind, dict) else kind(**known)
    except TypeError:  # A field that has no default is missing.
        raise Misfit from None


def _tuple_of(items: list[_Decoder], values: list[Any]) -> Any:
    return tuple(item(it) for item, it in zip(items, values)) if len(values) == len(items) else _refuse()


def _at(step: str, decoder: _Decoder, value: Any) -> Any:
    try:
        return decoder(value)
    except Misfit as misfit:
        raise Misfit(step + misfit.path) from None


def _items(value: Any) -> Any:
    return value if type(value) in (list, tuple) else _refuse()


def _of_type(kind: type, value: Any) -> Any:
    return value if type(value) is kind else _refuse()


def _refuse() -> NoReturn:
    raise Misfit
