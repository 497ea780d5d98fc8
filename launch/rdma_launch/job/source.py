"""Reads YAML into text, lists and mappings that remember their line, and writes those as YAML again.

YAML's own typing is never applied: it would turn `4:00:00` into 14400, `off` into false and `007` into 7.
"""

import re
from pathlib import Path

import yaml

from rdma_launch.errors import InputError
from rdma_launch.util.files import ODD_SPACE, PLAIN_SPACES, left_behind, read_text
from rdma_launch.util.values import Place, Value

LARGEST_FILE_KIB = 1024
DEEPEST_NESTING = 32
MOST_VALUES = 20_000
# With every alias written out, and every value under its whole dotted key.
MOST_CHARACTERS = 4 << 20
_SINGLE_QUOTES = "Use single quotes, in which a backslash is plain text."
_FEWER = "Use fewer aliases, and put long lists in a file of their own."


def read_file(path: Path, what: str = "the job file", if_absent: str = "`rdma-launch init` writes one.") -> Value:
    """Read and parse a file. `what` names it in an error, and `if_absent` is the fix if it cannot be opened."""
    return parse(read_text(path, what, if_absent, LARGEST_FILE_KIB), str(path))


def parse(text: str, file: str) -> Value:
    """Return the values in a YAML text. Raise InputError at the line of a fault, or past a limit."""
    try:
        _check_size(text, file)
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except yaml.reader.ReaderError as error:
        place = Place(file, text.count("\n", 0, error.position) + 1)
        raise place.error(f"the control character {chr(int(error.character))!a}", "Remove it.") from None
    except (ValueError, OverflowError):
        # PyYAML hands the number in an escape to Python unchecked.
        raise Place(file).error("not valid YAML: a `\\U` escape is no character", _SINGLE_QUOTES) from None
    return Value("", Place(file, 1)) if root is None else _Converter(file).convert(root, root, ())


def _check_size(text: str, file: str) -> None:
    """Refuse a text that is too deep or too long before it is composed, which recurses and keeps all of it."""
    depth = nodes = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        nodes += isinstance(event, yaml.NodeEvent)
        place = Place(file, event.start_mark.line + 1 if event.start_mark else None)
        if depth > DEEPEST_NESTING:
            raise place.error(f"nested more than {DEEPEST_NESTING} deep", "Use dotted keys.")
        # A key is a node too.
        if nodes > 2 * MOST_VALUES:
            raise place.error(f"more than {MOST_VALUES} values", _FEWER)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> InputError:
    problem, mark = error.problem or "unreadable text", error.problem_mark
    if "'\\t'" in problem:
        return Place(file, mark.line + 1 if mark else None).error("a tab, which YAML forbids here", "Use spaces.")
    if error.context_mark and ("end of stream" in problem or "stream end" in problem or "expected ':'" in problem):
        mark = error.context_mark
    line = mark.line + 1 if mark else None
    if "another document" in problem:
        fix = "Keep one job in a file: remove the second `---`."
    elif "escape" in problem:
        fix = _SINGLE_QUOTES
    else:
        usual = "Check the indentation and brackets, and quote text that holds `: `, `#`, `{` or `[`."
        fix = left_behind(text, line) or usual
    return Place(file, line).error(f"not valid YAML: {problem}", fix)


class _Converter:
    """Turns PyYAML's nodes into values, with aliases and `<<` written out."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._count = self._characters = 0

    def convert(self, node: yaml.Node, at: yaml.Node, above: tuple[str, ...]) -> Value:
        """Return a node's value, placed at the node `at`. `above` has the keys that lead to it."""
        place = Place(self._file, at.start_mark.line + 1)
        self._count += 1
        self._characters += sum(map(len, above)) + len(node.value)
        if len(above) > DEEPEST_NESTING:
            raise place.error(f"aliases nest more than {DEEPEST_NESTING} deep, or one holds itself", _FEWER)
        if self._count > MOST_VALUES:
            raise place.error(f"more than {MOST_VALUES} values, with its aliases written out", _FEWER)
        if self._characters > MOST_CHARACTERS:
            raise place.error(f"more than {MOST_CHARACTERS >> 20} MiB, with its aliases and keys written out", _FEWER)
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise place.error(f"`{node.tag}` is read as a YAML tag", "Quote text that starts with `!`.")
        if isinstance(node, yaml.MappingNode):
            return Value(self._mapping(node, above), place)
        if isinstance(node, yaml.SequenceNode):
            return Value([self.convert(item, item, (*above, "")) for item in node.value], place)
        return Value(self._text(node, place), place, quoted=getattr(node, "style", None) is not None)

    def _mapping(self, node: yaml.MappingNode, above: tuple[str, ...]) -> dict[str, Value]:
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key, item in node.value:
            place = Place(self._file, key.start_mark.line + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise place.error("a key must be plain text", "Quote text that starts with `{` or `[`.")
            name = self._text(key, place)
            if ODD_SPACE.search(name):
                raise place.error(f"the key {name[:60]!a} holds a space that YAML reads as a letter", PLAIN_SPACES)
            value = self.convert(item, key, (*above, name))
            if name == "<<":
                for source in value.as_list:
                    if not isinstance(source.content, dict):
                        raise value.place.error("`<<` merges mappings only", "Point it at a mapping.")
                    merged.update({key: it for key, it in source.content.items() if key not in merged})
            elif name in own:
                raise value.place.error(f"duplicate key `{name}`, first on line {own[name].place.line}", "Keep one.")
            else:
                own[name] = value
        return {**merged, **own}

    @staticmethod
    def _text(node: yaml.Node, place: Place) -> str:
        try:
            # JSON writes a character beyond U+FFFF as two escapes, which PyYAML leaves apart.
            text = str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise place.error("half of a surrogate pair", "Type the character itself.") from None
        if "\0" in text:
            raise place.error("a NUL character, which no program can be given", "Remove it.")
        return text


def dump(value: Value) -> str:
    """Return the value as YAML that means the same when it is read again."""
    return str(yaml.serialize(_to_node(value), allow_unicode=True, width=120))


def _to_node(value: Value) -> yaml.Node:
    if isinstance(value.content, dict):
        pairs = [(_to_node(Value(key, value.place)), _to_node(item)) for key, item in value.content.items()]
        return yaml.MappingNode("tag:yaml.org,2002:map", pairs)
    if isinstance(value.content, list):
        return yaml.SequenceNode("tag:yaml.org,2002:seq", list(map(_to_node, value.content)), flow_style=False)
    if value.quoted or re.search(r"[\n\r\x85\u2028\u2029]", value.content):
        return yaml.ScalarNode("tag:yaml.org,2002:str", value.content, style='"')
    # With the tag that YAML would infer, it is written bare; text that cannot be is quoted.
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, value.content, (True, False))  # type: ignore[no-untyped-call]
    return yaml.ScalarNode(tag, value.content)
