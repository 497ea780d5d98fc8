"""Reads the part of bash's grammar that training scripts use into a tree."""

from __future__ import annotations

import bisect
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from rdma_launch.errors import InputError
from rdma_launch.util.values import Place

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
WORD_ENDS = " \t\n;&|<>()"
_C_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "e": "\x1b", "\\": "\\", "'": "'", '"': '"'}


DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_WHOLE_WORD = r"(?=[\s;&|<>()]|\Z)"
_REDIRECTION = r"(?:[0-9]*(?:<<<|<<-?|>>|>&|<&|>\||<>|[<>])|&>>?)(?!\()"
_END_OF_BRANCH = ";;"


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`${name[index]<operator>argument}`. `prefix` is `#` for a length, or `!`."""

    name: str
    quoted: bool
    prefix: str = ""
    index: Word | None = None
    operator: str = ""
    argument: Word = ()


@dataclass(frozen=True)
class Substitution:
    source: str
    body: Block
    quoted: bool


@dataclass(frozen=True)
class Arithmetic:
    expression: Word


Word = tuple[Text | Parameter | Substitution | Arithmetic, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    index: Word | None
    append: bool
    value: Word | list[Word]


@dataclass(frozen=True)
class Simple:
    place: Place
    assignments: list[Assignment]
    # Assignments among these are the arguments of `export` and its like.
    words: list[Word | Assignment]


@dataclass(frozen=True)
class Test:
    """`[[ ... ]]`; its operators are words too."""

    place: Place
    words: list[Word]


@dataclass(frozen=True)
class Calculation:
    place: Place
    expression: Word


@dataclass(frozen=True)
class Chain:
    """`a && b`, `a || b`, `a | b`, or with no left side `! b`."""

    left: Command | None
    operator: str
    right: Command


@dataclass(frozen=True)
class Block:
    commands: list[Command] = field(default_factory=list)
    subshell: bool = False


@dataclass(frozen=True)
class If:
    place: Place
    condition: Block
    then: Block
    otherwise: Block


@dataclass(frozen=True)
class Case:
    place: Place
    subject: Word
    branches: list[tuple[list[Word], Block]]


@dataclass(frozen=True)
class For:
    """Without `items`, it counts in C's way."""

    place: Place
    name: str
    items: list[Word] | None
    body: Block


@dataclass(frozen=True)
class While:
    place: Place
    condition: Command
    body: Block


@dataclass(frozen=True)
class Function:
    name: str
    body: Command


Command = Simple | Test | Calculation | Chain | Block | If | Case | For | While | Function


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    """The way to `re`'s own cache takes longer than the match."""
    return re.compile(pattern, re.DOTALL)


class Scanner(ABC):
    def __init__(self, text: str, file: str) -> None:
        self.text, self.at, self._file = text, 0, file
        self._line_ends = [found.start() for found in re.finditer("\n", text)]

    @abstractmethod
    def block(self, *ends: str) -> Block:
        """The commands up to one of those words, which is left unread."""

    def place(self, at: int | None = None) -> Place:
        return Place(self._file, bisect.bisect_left(self._line_ends, self.at if at is None else at) + 1)

    def error(self, message: str, at: int | None = None) -> InputError:
        return self.place(at).error(
            f"cannot read the script: {message}", "If `bash -n` accepts it, simplify this line."
        )

    def peek(self, pattern: str) -> re.Match[str] | None:
        return _compiled(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self.at = found.end()
        return found

    def close(self, closer: str, opened_at: int) -> None:
        if not self.take(re.escape(closer)):
            raise self.error(f"what opens here has no `{closer}`", opened_at)

    def word(self, ends: str = WORD_ENDS, quoted: bool = False) -> Word:
        parts: list[Text | Parameter | Substitution | Arithmetic] = []
        while self.at < len(self.text) and self.text[self.at] not in ends:
            start = self.at
            if self.take(r"\\\n"):
                continue
            if found := self.take(r'\\([$`"\\])' if quoted else r"\\(.)"):
                parts.append(Text(found[1], True))
            elif self.take(r'"' if quoted else r'\$?"'):
                parts += self.word('"', quoted=True) or [Text("", True)]
                self.close('"', start)
            elif not quoted and (found := self.take(r"\$'((?:\\.|[^'\\])*)'")):
                parts.append(Text(re.sub(r"\\(.)", lambda it: _C_ESCAPES.get(it[1], it[0]), found[1]), True))
            elif not quoted and (found := self.take(r"'([^']*)")):
                parts.append(Text(found[1], True))
                self.close("'", start)
            elif part := self._expansion(quoted):
                parts.append(part)
            else:
                plain = self.take(rf"""[^{re.escape(ends)}\\$`'"]+|.""")
                parts.append(Text(plain[0] if plain else "", quoted))
        return tuple(parts)

    def arithmetic(self) -> Word:
        """After its `((`."""
        start, depth = self.at, 0
        expression: Word = ()
        while True:
            expression += self.word("()", quoted=True)
            if not depth and self.take(r"\)\)"):
                return expression
            bracket = self.take(r"[()]")
            if not bracket:
                raise self.error("what opens here has no `))`", start)
            depth += 1 if bracket[0] == "(" else -1
            expression += (Text(bracket[0], True),)

    def index(self) -> Word | None:
        start = self.at
        if not self.take(r"\["):
            return None
        index = self.word("]")
        self.close("]", start)
        return index

    def _expansion(self, quoted: bool) -> Parameter | Substitution | Arithmetic | None:
        start = self.at
        if self.take(r"\$\(\("):
            return Arithmetic(self.arithmetic())
        if self.take(r"\$\("):
            body = self.block(")")
            self.close(")", start)
            return Substitution(self.text[start + 2 : self.at - 1], body, quoted)
        if found := self.take(r"`((?:\\.|[^`\\])*)"):
            self.close("`", start)
            return Substitution(found[1], Block(), quoted)
        if found := self.take(rf"\$\{{([#!]?)({NAME}|[0-9]+|[@*#?$!-])"):
            index, operator = self.index(), self.take(r":?[-=+?]|##?|%%?|//?|\^\^?|,,?|:|")
            # Even between double quotes, a pattern is one.
            argument = self.word("}", quoted and bool(operator and operator[0][-1:] in tuple("-=+?")))
            self.close("}", start)
            return Parameter(found[2], quoted, found[1], index, operator[0] if operator else "", argument)
        if found := self.take(rf"\$({NAME}|[0-9@*#?$!-])"):
            return Parameter(found[1], quoted)
        return None


def parse_script(text: str, file: str) -> Block:
    parser = _Parser(text, file)
    try:
        return parser.block()
    except RecursionError:
        raise parser.error("it is nested too deeply") from None


class _Parser(Scanner):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        # The last lines of those that begin after this line.
        self._here_documents: list[str] = []

    def block(self, *ends: str) -> Block:
        commands: list[Command] = []
        while True:
            self._skip(lines=True)
            if self.at >= len(self.text) or any(map(self._sees, ends)):
                return Block(commands)
            commands.append(self._chain(r"&&|\|\|", self._pipeline))
            self._skip()
            self.take(r";(?![;&])|&")

    def _skip(self, lines: bool = False) -> None:
        while self.take(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?") and lines and self.take(r"\n"):
            while self._here_documents:
                self.take(rf"(?m).*?(?:^\t*{re.escape(self._here_documents.pop(0))}$\n?|\Z)")

    def _sees(self, word: str) -> bool:
        return bool(self.peek({")": r"\)", _END_OF_BRANCH: r";;|;&"}.get(word) or re.escape(word) + _WHOLE_WORD))

    def _keyword(self, word: str) -> bool:
        self.at += len(word) * (seen := self._sees(word))
        return seen

    def _until(self, end: str, opened_at: int) -> Block:
        block = self.block(end)
        self.close(end, opened_at)
        return block

    def _chain(self, operators: str, operand: Callable[[], Command]) -> Command:
        command = operand()
        while operator := self.take(rf"(?:[ \t]|\\\n)*({operators})"):
            self._skip(lines=True)
            command = Chain(command, operator[1].rstrip("&") or "&&", operand())
        return command

    def _pipeline(self) -> Command:
        negated = self._keyword("!")
        self._skip()
        pipeline = self._chain(r"\|(?!\|)&?", self._command)
        return Chain(None, "!", pipeline) if negated else pipeline

    def _command(self) -> Command:
        command = self._compound()
        if command is None:
            return self._simple()
        while self._redirection():
            pass
        return command

    def _compound(self) -> Command | None:
        start, place = self.at, self.place()
        if self._keyword("if"):
            return self._if(start)
        if self._keyword("case"):
            return self._case(start)
        if self._keyword("for") or self._keyword("select"):
            return self._for(start)
        if (until := self._keyword("until")) or self._keyword("while"):
            condition = self._until("do", start)
            return While(place, Chain(None, "!", condition) if until else condition, self._until("done", start))
        if self._keyword("[["):
            return Test(place, self._test_words(start))
        if self.take(r"\(\("):
            return Calculation(place, self.arithmetic())
        if self.take(r"\("):
            return Block(self._until(")", start).commands, subshell=True)
        if self._keyword("{"):
            return self._until("}", start)
        if found := self.take(r"function[ \t]+([\w:.-]+)(?:[ \t]*\([ \t]*\))?|([\w:.-]+)[ \t]*\([ \t]*\)"):
            self._skip(lines=True)
            return Function(found[1] or found[2], self._command())
        return None

    def _if(self, start: int) -> If:
        place, condition, then = self.place(), self._until("then", start), self.block("elif", "else", "fi")
        if self._keyword("elif"):
            return If(place, condition, then, Block([self._if(start)]))
        self._keyword("else")
        return If(place, condition, then, self._until("fi", start))

    def _case(self, start: int) -> Case:
        self._skip()
        case = Case(self.place(), self.word(), [])
        self._skip(lines=True)
        self.close("in", start)
        self._skip(lines=True)
        while not self._keyword("esac"):
            patterns: list[Word] = []
            while not patterns or self.take(r"\|"):
                self.take(r"\(?(?:[ \t]|\\\n)*")
                patterns.append(self.word())
                self._skip()
            self.close(")", start)
            case.branches.append((patterns, self.block(_END_OF_BRANCH, "esac")))
            self.take(r";;&?|;&")
            self._skip(lines=True)
        return case

    def _for(self, start: int) -> For:
        place = self.place()
        items: list[Word] | None = None
        name = self.take(rf"[ \t]*(\(\()?[ \t]*({NAME}|)")
        assert name
        if name[1]:
            self.arithmetic()
        else:
            self._skip(lines=True)
            items = self._words() if self._keyword("in") else [(Parameter("@", True),)]
        self.take(r"[ \t]*;")
        self._until("do", start)
        return For(place, name[2], items, self._until("done", start))

    def _test_words(self, start: int) -> list[Word]:
        words: list[Word] = []
        while True:
            self._skip(lines=True)
            if self._keyword("]]"):
                return words
            if self.at >= len(self.text):
                raise self.error("what opens here has no `]]`", start)
            if words and words[-1] == (Text("=~", False),):
                words.append(self.word(" \t\n"))
            else:
                operator = self.take(r"&&|\|\||[()<>;&|]")
                words.append((Text(operator[0], False),) if operator else self.word())

    def _words(self, lines: bool = False) -> list[Word]:
        words: list[Word] = []
        while True:
            self._skip(lines)
            if not (word := self.word()):
                return words
            words.append(word)

    def _simple(self) -> Simple:
        start, command = self.at, Simple(self.place(), [], [])
        while True:
            if self._redirection():
                continue
            declares = command.words[:1] in [[(Text(name, False),)] for name in DECLARATIONS]
            if (declares or not command.words) and (assignment := self._assignment()):
                (command.words if declares else command.assignments).append(assignment)
            elif word := self._argument():
                command.words.append(word)
            elif self.at == start:
                raise self.error(
                    f"`{self.text[start : start + 1]}` is out of place" if self.peek(".") else "it ends early"
                )
            else:
                return command

    def _argument(self) -> Word:
        start = self.at
        if self.take(r"[<>]\("):
            body = self._until(")", start)
            return (Substitution(self.text[start + 2 : self.at - 1], body, True),)
        return self.word()

    def _assignment(self) -> Assignment | None:
        start = self.at
        name = self.take(rf"{NAME}(?=(?:\[[^\]\n]*\])?\+?=)")
        if not name:
            return None
        index, append = self.index(), bool(self.take(r"\+"))
        self.close("=", start)
        if not self.take(r"\("):
            return Assignment(name[0], index, append, self.word())
        items = self._words(lines=True)
        self.close(")", start)
        return Assignment(name[0], index, append, items)

    def _redirection(self) -> bool:
        """Where output goes is of no account: the run folder gets it."""
        self._skip()
        operator = self.take(_REDIRECTION)
        if operator:
            self._skip()
            target = self._argument()
            if re.fullmatch(r"[0-9]*<<-?", operator[0]):
                self._here_documents.append("".join(part.text for part in target if isinstance(part, Text)))
        return bool(operator)
