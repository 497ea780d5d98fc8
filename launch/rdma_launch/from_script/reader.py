"""Walks a script as bash would, and notes the programs that it would start in place of starting them."""

import contextlib
import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rdma_launch.errors import InputError
from rdma_launch.from_script import gaps, parser
from rdma_launch.from_script.gaps import Program, ScriptFacts
from rdma_launch.from_script.parser import Assignment, Command
from rdma_launch.from_script.words import TooLarge, Words, holds, negated, substituted
from rdma_launch.from_script.wrappers import unwrap
from rdma_launch.util.files import ODD_SPACE, PLAIN_SPACES, read_text
from rdma_launch.util.values import Place

_LARGEST_SCRIPT_KIB = 128
_MOST_STEPS = 20_000
_MOST_ROUNDS = 200
# Beside expanding a character.
_COST_OF_PARSING = 16
_SEARCH_PATHS = "(PYTHON|C|MAN|LIBRARY_|LD_LIBRARY_)?PATH"
_OF_THE_NODE = re.compile(rf"{_SEARCH_PATHS}|SLURM\w+|LD_PRELOAD|CONDA_PREFIX|HOSTNAME|RANDOM|SECONDS|TMPDIR|[?$!-]")
_WITHOUT_EFFECT = (":", "true", "set", "shopt", "echo", "printf", "sleep", "wait", "trap", "tee", "printenv", "date")
_SETS_UP = re.compile(r"(module|ml|spack)\b|(conda|mamba|micromamba) (de)?activate\b")
_ACTIVATES = re.compile(r"activate|conda|mamba|rc$|profile|/etc/|/init/|setup-env|set_env|setvars")
_CONDA_HOOK = re.compile(r"[\w./~-]*(conda|mamba) (shell[\w. =-]*hook[\w. =-]*|info --base)")
_ASSIGNED_IN_ARITHMETIC = re.compile(r"\b([A-Za-z_]\w*) *(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)([A-Za-z_]\w*)")
ADD_TO_SETUP = "If the job needs it, add it to `setup`."
GIVE_INPUTS = "Export the script's variables before `init`, and put its arguments after `--`."


class _Jump(Exception):
    """Unwinds the walk for an `exit`, `return`, `break` or `continue`."""


class Reader:
    """Keeps the state that bash would have: variables, exports, functions and the working folder."""

    def __init__(self, findings: ScriptFacts, environ: Mapping[str, str], of_slurm: Mapping[str, str]) -> None:
        self._findings, self._environ, self._of_slurm = findings, environ, of_slurm
        self._words = Words(self._outer, self._substitute)
        self._exported: dict[str, Place] = {}
        self._functions: dict[str, Command] = {}
        self._scripts: dict[tuple[str, str], Command] = {}
        self._locals: list[dict[str, list[str]]] = []
        self._folder, self._place, self._steps = Path.cwd(), Place(""), 0
        # Where the script sources a file that is not here.
        self._unread: Place | None = None

    def read(self, text: str, file: str, arguments: Sequence[str]) -> None:
        """Walk a script with these arguments, and add what it would start and set up to the findings."""
        try:
            self._script(text, file, arguments)
        except (TooLarge, RecursionError):
            raise self._place.error("the script grows without end here", "Simplify it.") from None

    def _script(self, text: str, file: str, arguments: Sequence[str]) -> None:
        path = os.path.abspath(self._folder / file)
        self._findings.index(text, file)
        with self._subshell():
            self._words.variables.update({"0": [path], "BASH_SOURCE": [path], "@": list(arguments)})
            self._run(self._parsed(text, file))

    def _parsed(self, text: str, file: str) -> Command:
        if (text, file) not in self._scripts:
            self._words.spend(len(text) * _COST_OF_PARSING)
            self._scripts[text, file] = parser.parse_script(text, file)
        self._words.spend(len(text))
        return self._scripts[text, file]

    def _outer(self, name: str) -> str | None:
        if name == "PWD" or name in self._of_slurm:
            return self._of_slurm.get(name, str(self._folder))
        if _OF_THE_NODE.fullmatch(name):
            return gaps.gap(gaps.ON_THE_NODE, name)
        if name not in self._environ and self._unread:
            self._findings.give_up(self._unread, f"this file cannot be read here, and may set ${name}", GIVE_INPUTS)
            self._unread = None
        if name in self._environ:
            self._findings.inherited.append(name)
            self._findings.watch(name, self._environ[name])
        return self._environ.get(name)

    def _substitute(self, it: parser.Substitution) -> str:
        return substituted(it, self._words, self._folder, self._findings, self._place)

    @contextlib.contextmanager
    def _subshell(self) -> Iterator[None]:
        before = dict(self._words.variables), dict(self._exported), self._folder
        with contextlib.suppress(_Jump):
            yield
        self._words.variables, self._exported, self._folder = before

    @contextlib.contextmanager
    def _catching(self, *jumps: str) -> Iterator[None]:
        try:
            yield
        except _Jump as jump:
            if jump.args[0] not in jumps:
                raise

    def _run(self, command: Command) -> bool | None:
        """Walk one command. Say whether it succeeds, or return None where only running it would tell."""
        self._place, self._steps = getattr(command, "place", self._place), self._steps + 1
        if self._steps > _MOST_STEPS:
            raise TooLarge
        match command:
            case parser.Simple():
                return self._simple(command)
            case parser.Block(commands, subshell):
                truth: bool | None = True
                with self._subshell() if subshell else contextlib.nullcontext():
                    for each in commands:
                        truth = self._run(each)
                return truth
            case parser.Chain():
                return self._chain(command)
            case parser.Test():
                return holds(list(self._test_words(command)), self._folder, patterns=True)
            case parser.Calculation(place, expression):
                if (number := self._words.number(expression)) is None:
                    self._findings.leave(place, "this `((…))` cannot be worked out here")
                    for names in _ASSIGNED_IN_ARITHMETIC.findall(self._words.text(expression)):
                        self._words.variables["".join(names)] = [gaps.gap(gaps.COMPUTED, "a `((…))`")]
                return None if number is None else number != 0
            case parser.If(place, condition, then, otherwise):
                return self._run(then if self._decided(condition, place) else otherwise)
            case parser.Case():
                return self._case(command)
            case parser.For() | parser.While():
                with self._catching("break"):
                    for _ in self._rounds(command):
                        with self._catching("continue"):
                            self._run(command.body)
            case parser.Function(name, body):
                self._functions[name] = body
        return True

    def _decided(self, condition: Command, place: Place) -> bool:
        if (truth := self._run(condition)) is None:
            self._findings.assume(place, "this condition cannot be told from here, and is taken to be false")
            return bool(self._findings.guess(place))
        return truth

    def _chain(self, chain: parser.Chain) -> bool | None:
        if chain.left is None:
            return negated(self._run(chain.right))
        left = self._run(chain.left)
        if chain.operator == "|" or left == (chain.operator == "&&"):
            return self._run(chain.right)
        # As in `prepare && train`: programs are taken to succeed.
        if left is None and (chain.operator == "&&") != bool(self._findings.guess(self._place)):
            return self._run(chain.right) and None
        return left

    def _test_words(self, test: parser.Test) -> Iterator[str]:
        before = ""
        for word in test.words:
            if before == "=~":
                before = self._words.pattern(word, re.escape)
            elif before in ("=", "==", "!="):
                before = self._words.pattern(word)
            else:
                before = self._words.text(word)
            yield before

    def _case(self, case: parser.Case) -> bool | None:
        subject = gaps.as_bash_sees(self._words.text(case.subject))
        if not gaps.known(subject):
            self._findings.assume(case.place, f"{gaps.why_unknown(subject)}, so this `case` takes its default branch")
            if way := self._findings.guess(case.place, len(case.branches) + 1):
                return self._run(case.branches[way - 1][1])
        for patterns, body in case.branches:
            if any(fnmatch.fnmatchcase(subject, self._words.pattern(it)) for it in patterns):
                return self._run(body)
        return True

    def _rounds(self, loop: parser.For | parser.While) -> Iterator[None]:
        if isinstance(loop, parser.For):
            counter = [gaps.gap(gaps.COMPUTED, "the loop's count")]
            items = counter if loop.items is None else self._words.fields(loop.items)
            for item in counter if any(re.search(r"\{.*(\.\.|,).*\}", it) for it in items) else items:
                self._words.variables[loop.name] = [item]
                yield
            return
        for _ in range(_MOST_ROUNDS):
            if not self._decided(loop.condition, loop.place):
                return
            yield

    def _simple(self, command: parser.Simple) -> bool | None:
        plain = [word for word in command.words if not isinstance(word, Assignment)]
        if self._hooks_conda(plain):
            return True
        words = self._words.fields(plain)
        if words and words[0] in parser.DECLARATIONS:
            self._declare(words, [word for word in command.words if isinstance(word, Assignment)])
            return True
        if not words:
            for assignment in command.assignments:
                self._assign(assignment)
            return True
        before = {it.name: self._words.variables.get(it.name) for it in command.assignments}
        exported = dict(self._exported)
        for assignment in command.assignments:
            self._assign(assignment)
            self._exported[assignment.name] = self._place
        truth = self._call(words)
        for name, values in before.items():
            self._words.variables.pop(name, None)
            self._words.variables.update({name: values} if values is not None else {})
            if name not in exported:
                self._exported.pop(name, None)
        return truth

    def _hooks_conda(self, words: Sequence[parser.Word]) -> bool:
        """Say whether this loads conda's hook. `conda activate` needs that line before it, so `setup` gets it."""
        match words:
            case [[parser.Text("eval" | "source" | "." as name)], [parser.Substitution(source), *rest]]:
                ending = self._words.text(tuple(rest))
                if _CONDA_HOOK.fullmatch(source) and re.fullmatch(r"[\w./-]*", ending):
                    self._findings.setup.append((f'{name} "$({source}){ending}"', self._place))
                    return True
        return False

    def _assign(self, it: Assignment) -> None:
        words = self._words
        values = list(words.values(it.name) if it.append or it.index is not None else [])
        if isinstance(it.value, list):
            values += words.fields(it.value)
        else:
            index = 0 if it.index is None else words.number(it.index)
            if index is None or index < 0:
                self._findings.leave(self._place, f"an item of `{it.name}`, whose index is no number")
                self._set(it.name, [gaps.gap(gaps.COMPUTED, f"the index of `{it.name}`")])
                return
            start = "".join(values[index : index + 1]) if it.append else ""
            values[index : index + 1] = [start + words.text(it.value)]
        self._set(it.name, values)

    def _set(self, name: str, values: list[str]) -> None:
        if sum(len(value) + 1 for value in values) > 1 << 20:
            raise TooLarge
        self._words.spend(len(values) + sum(map(len, values[:1])))
        self._words.variables[name] = values
        self._findings.watch(name, "".join(values))
        if name in self._exported or name == "PATH":
            self._export(name)

    def _export(self, name: str) -> None:
        """Export a variable. One that builds on the node's own, such as PATH, must be left to `setup`."""
        value = "".join(self._words.values(name)[:1])
        word = None if gaps.known(value) or self._findings.is_secret(name, value) else gaps.as_shell_word(value)
        if word:
            self._findings.setup.append((f"export {name}={word}", self._place))
            self._words.variables[name] = [gaps.gap(gaps.ON_THE_NODE, name)]
            self._exported.pop(name, None)
        else:
            self._exported[name] = self._place

    def _declare(self, words: Sequence[str], assignments: Sequence[Assignment]) -> None:
        flags = "".join(word for word in words if word.startswith("-"))
        named = [word.partition("=") for word in words[1:] if not word.startswith("-")]
        for word in (name for name, _, _ in named if not name.isidentifier()):
            self._findings.give_up(self._place, f"this `{words[0]}`: {gaps.why_unknown(word)}", "Put them under `env`.")
        named = [it for it in named if it[0].isidentifier()]
        names = [*(it.name for it in assignments), *(name for name, _, _ in named)]
        for name in names if words[0] == "local" and self._locals else ():
            self._locals[-1].setdefault(name, self._words.variables.get(name, []))
        for assignment in assignments:
            self._assign(assignment)
        for name, equals, value in named:
            if equals:
                self._set(name, [value])
        exports = words[0] == "export" or "x" in flags
        for name in names:
            if "A" in flags:
                self._set(name, [gaps.gap(gaps.COMPUTED, f"the associative array `{name}`")])
            elif exports and self._words.values(name) != [gaps.gap(gaps.ON_THE_NODE, name)]:
                self._export(name)

    def _call(self, words: list[str]) -> bool | None:
        variables = self._words.variables
        match words:
            case [name, *arguments] if name in self._functions:
                self._locals.append({"@": variables["@"]})
                variables["@"] = arguments
                truth = None
                with self._catching("return"):
                    truth = self._run(self._functions[name])
                self._words.variables.update(self._locals.pop())
                return truth
            case ["[", *condition, "]"] | ["test", *condition]:
                return holds(condition, self._folder)
            case ["false"]:
                return False
            case ["exit", *_] if not any(unwrap(it.words).trains for it in self._findings.programs):
                self._findings.assume(self._place, "the script would stop here, but is read on", GIVE_INPUTS)
            case ["exit" | "return" | "break" | "continue" as jump, *_]:
                raise _Jump(jump)
            case ["shift", *count]:
                shifted = int(count[0]) if count and re.fullmatch("[0-9]{1,6}", count[0]) else 1
                variables["@"] = variables["@"][shifted:]
            case ["set", "--", *arguments]:
                variables["@"] = arguments
            case ["unset", *names]:
                for name in names:
                    variables[name] = []
                    self._exported.pop(name, None)
            case ["read" | "mapfile" | "readarray" | "let" | "getopts" as name, *names]:
                for target in re.findall(r"(?:^| )([A-Za-z_]\w*)", " ".join(names)):
                    variables[target] = [gaps.gap(gaps.COMPUTED, f"`{name}`")]
                return None
            case ["cd" | "pushd", *_, path] if gaps.known(path):
                self._folder = Path(os.path.abspath(self._folder / path))
            case ["eval", *rest] if gaps.known(text := gaps.as_bash_sees(" ".join(rest))):
                return self._run(self._inline(text))
            case ["source" | ".", file, *_] if not _ACTIVATES.search(file) and (sourced := self._text_of(file)):
                with self._catching("return"):
                    self._run(self._parsed(sourced, file))
            case [name, *_] if name in ("source", ".") or _SETS_UP.match(" ".join(words)):
                self._set_up(words)
            case [name, *_] if name not in _WITHOUT_EFFECT:
                self._start(words)
                return None
        return True

    def _set_up(self, words: list[str]) -> None:
        if words[0] in ("source", ".") and words[1:] and "/" in words[1] and gaps.known(words[1]):
            words[1] = os.path.abspath(self._folder / words[1])
        if words[0] in ("source", ".") and not _ACTIVATES.search(" ".join(words)):
            self._unread = self._place
        quoted = list(map(gaps.as_shell_word, words))
        if None in quoted:
            self._findings.leave(self._place, f"`{words[0]} …`: {gaps.why_unknown(' '.join(words))}", ADD_TO_SETUP)
        else:
            self._findings.setup.append((" ".join(filter(None, quoted)), self._place))

    def _start(self, words: list[str]) -> None:
        """Note a program that the script starts. If it is a shell script, read it too, inside the same wrappers."""
        place, first = self._place, len(self._findings.programs)
        inner = unwrap(words).words
        match inner:
            case [shell, *rest] if os.path.basename(shell) in ("bash", "sh"):
                flags = list(itertools.takewhile(lambda word: word.startswith("-"), rest))
                rest, inline = rest[len(flags) :], any(re.fullmatch(r"-\w*c\w*", flag) for flag in flags)
            case _:
                rest, inline = inner if inner and inner[0].endswith(".sh") else [], False
        if rest and inline:
            with self._subshell():
                self._words.variables["@"] = rest[2:]
                self._run(self._inline(rest[0]))
        elif rest and (text := self._text_of(rest[0])):
            self._script(text, rest[0], rest[1:])
        else:
            env = {name: (values[0], at) for name, at in self._exported.items() if (values := self._words.values(name))}
            self._words.spend(sum(len(name) + len(value) for name, (value, _) in env.items()))
            self._findings.programs.append(Program(place, words, env, self._folder))
            return
        for program in self._findings.programs[first:]:
            program.words[:0] = words[: len(words) - len(inner)]

    def _inline(self, text: str) -> Command:
        return self._parsed("\n" * ((self._place.line or 1) - 1) + text, self._place.file)

    def _text_of(self, file: str) -> str | None:
        if gaps.known(file) and os.path.isfile(self._folder / file):
            with contextlib.suppress(InputError):
                return script_text(self._folder / file)
        return None


def script_text(path: Path) -> str:
    """Read a script, with Unix line ends. Refuse a binary file, and indentation that bash would misread."""
    text = re.sub(r"\r\n?", "\n", read_text(path, "the script", "Give --from a shell script.", _LARGEST_SCRIPT_KIB))
    if "\0" in text:
        raise Place(str(path)).error("this is no text file", "Give --from a shell script.")
    if found := re.search(rf"(?m)^[ \t]*{ODD_SPACE.pattern}", text):
        place = Place(str(path), text.count("\n", 0, found.start()) + 1)
        raise place.error("this line is indented with a space that bash reads as a letter", PLAIN_SPACES)
    return text
