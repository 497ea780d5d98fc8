"""VERL's keys as Hydra overrides: from a job's values to Hydra's text, and back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rdma_launch.util.values import Place, Value

VERL_SECTIONS = ("actor_rollout_ref", "algorithm", "critic", "data", "reward", "trainer")
# The place of the values that the launcher adds.
OURS = Place("rdma-launch")

_KEY = re.compile(r"(\+\+|\+|~)?([A-Za-z_0-9][\w-]*(?:[./@][\w-]+)*)", re.ASCII)
# Hydra reads these as numbers, booleans or null. A leading zero, as in 007, makes text.
_DIGITS = r"[0-9](?:_?[0-9])*"
_WHOLE = r"(?:0|[1-9](?:_?[0-9])*)"
_TYPED = re.compile(
    rf"[+-]?(?:(?:{_WHOLE}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan)|true|false", re.IGNORECASE
)
_YAML_FLOATS = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}

_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_BARE = re.compile(r"""(?:\$\{[^}]*\}|\\.|[^,\[\]{}()'"])*""", re.DOTALL)
_DICT_KEY = re.compile(r"([^,:\[\]{}]+):")


@dataclass(frozen=True)
class Override:
    """Holds one dotted key with its value. As text, it is Hydra's argument."""

    key: str
    value: Value
    prefix: str = ""  # Hydra's: + adds a key, ++ adds or replaces it, ~ deletes it

    @property
    def text(self) -> str | None:
        return self.value.content if isinstance(self.value.content, str) and not self.value.null else None

    def __str__(self) -> str:
        if self.prefix == "~" and self.value.null:
            return f"~{self.key}"
        return f"{self.prefix}{self.key}={render(self.value)}"


Overrides = dict[str, Override]


def keep_key(is_sft: bool) -> str:
    """Return the key that says how many checkpoints this trainer keeps."""
    return "trainer.max_ckpt_to_keep" if is_sft else "trainer.max_actor_ckpt_to_keep"


def text_of(overrides: Overrides, key: str) -> str | None:
    """Return a key's text, or None where it is not given, is null, or is a list or a mapping."""
    return overrides[key].text if key in overrides else None


def count_of(overrides: Overrides, key: str, default: int) -> int:
    """Return a key's whole number, or the default where it has none."""
    text = text_of(overrides, key) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) else default


def is_true(overrides: Overrides, key: str) -> bool:
    """Say whether the key is given as true, in any case."""
    return (text_of(overrides, key) or "").lower() == "true"


def flatten(section: Value) -> Overrides:
    """Return a section's overrides by dotted key. Giving a key both nested and dotted is a duplicate."""
    overrides: Overrides = {}
    for override in _walk(section, "", ""):
        if first := overrides.get(override.key):
            message = f"duplicate key `verl.{override.key}`, first on line {first.value.place.line}"
            raise override.value.place.error(message, "Keep one.")
        overrides[override.key] = override
    return overrides


def literal(text: str) -> Value:
    """Return a value for text of ours, such as a path, in which `${` must not be resolved."""
    escaped = re.sub(r"(?<!\\)(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)
    return Value(escaped, OURS, quoted=True)


def render(value: Value) -> str:
    """Write a value in Hydra's grammar, so that Hydra reads what was typed."""
    content = value.content
    if isinstance(content, list):
        return f"[{','.join(map(render, content))}]"
    if isinstance(content, dict):
        return "{" + ",".join(f"{_inner_key(key, item)}:{render(item)}" for key, item in content.items()) + "}"
    if value.null:
        return "null"
    if not value.quoted and (content.lower() in _YAML_FLOATS or (content.isascii() and _TYPED.fullmatch(content))):
        return _YAML_FLOATS.get(content.lower(), content)
    # Backslashes are plain text, except before a quote, the closing one included.
    escaped = re.sub(r"(?<!\\)(\\*)('|\Z)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), content)
    return f"'{escaped}'"


def _walk(section: Value, above: str, prefix: str) -> Iterator[Override]:
    for name, value in section.as_mapping.items():
        found = _KEY.fullmatch(name)
        if not found:
            fix = "Write `key: value`, not `key=value`." if "=" in name else "Use letters, digits, `_`, `-` and `.`."
            raise value.place.error(f"Hydra cannot take the key {name!r}", fix)
        key, own_prefix = above + found[2], found[1] or prefix
        if value.as_mapping:
            yield from _walk(value, f"{key}.", own_prefix)
        else:
            yield Override(key, value, own_prefix)


def _inner_key(key: str, value: Value) -> str:
    if not re.fullmatch(r"[\w./-]+", key, re.ASCII):
        raise value.place.error(f"Hydra cannot take the key {key!r} inside a list", "Use letters, digits and `_`.")
    return key


def parse_value(text: str, place: Place) -> Value | None:
    """Read a value in Hydra's grammar. Return None where Hydra would refuse it, or see a sweep or a function."""
    try:
        value, rest = _value(text, place)
    except (ValueError, RecursionError):
        return None
    return None if rest else value


def plain_text(text: str, place: Place) -> Value:
    """Return text as a value that is quoted only where it would be read as a number, a boolean or null."""
    bare = Value(text, place)
    return bare if render(bare).startswith("'") else Value(text, place, quoted=True)


def _value(text: str, place: Place) -> tuple[Value, str]:
    text = text.lstrip(" \t")
    if found := _QUOTED.match(text):
        # Backslashes count as escapes only before a quote.
        content = re.sub(rf"(\\+)({found[1]}|\Z)", lambda it: it[1][: len(it[1]) // 2] + it[2], found[2])
        return plain_text(content, place), text[found.end() :].lstrip(" \t")
    if text.startswith(("[", "{")):
        return _collection(text, place)
    found = _BARE.match(text)
    assert found
    content = re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", found[0].rstrip(" \t"))
    value = Value("null", place) if content.lower() == "null" else Value(content, place)
    return Value(content, place, quoted=True) if content in ("", "~", ".inf", ".nan") else value, text[found.end() :]


def _collection(text: str, place: Place) -> tuple[Value, str]:
    closer, rest = "]" if text[0] == "[" else "}", text[1:].lstrip(" \t")
    items: dict[str, Value] = {}
    while not rest.startswith(closer):
        if items and not rest.startswith(","):
            raise ValueError
        rest, key = rest[1:] if items else rest, str(len(items))
        if closer == "}":
            if not (found := _DICT_KEY.match(rest)):
                raise ValueError
            key, rest = found[1].strip(" \t'\""), rest[found.end() :]
        items[key], rest = _value(rest, place)
    return Value(items if closer == "}" else list(items.values()), place), rest[1:].lstrip(" \t")
