"""Takes a command out of what starts it: srun, a container, `ray job submit`, torchrun and the like."""

import os
import re
from dataclasses import dataclass, field

from rdma_launch.from_script.gaps import known

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
OVERRIDE = re.compile(r"(\+\+?|~)?[A-Za-z_][\w./@-]*=|~[A-Za-z_][\w.-]*$")
_OF_VERL = re.compile(r"verl[./]trainer[./](main_ppo|sft_trainer)|^\+*actor_rollout_ref\.")
_NO_PYTHON = ("--no-python", "--no_python")
# Each wrapper's own words, and those of its options that take no value.
_WRAPPERS = {
    r"exec|time|nohup|command|setsid|stdbuf": r".*",
    r"env": r"-[i0]|--ignore-environment",
    r"nice|timeout \S+": "",
    r"srun": r"-[lQuvKOEXZs]+|--(overlap|exclusive|exact|label|unbuffered|pty|whole|quiet|verbose|kill-on-bad-exit"
    r"|overcommit|oversubscribe|preserve-env|no-.*|container-(mount-home|remap-root|writable|readonly|entrypoint))",
    r"(apptainer|singularity) (exec|run)": r"-[ceCfw]+|--(nv|nvccli|rocm|cleanenv|contain(all)?|writable(-tmpfs)?"
    r"|fakeroot|userns|compat|no-(home|init|eval|umask))",
    r"ray job submit": r"-v|--(no-wait|verbose)",
    r"uv run": r"-[qv]|--(frozen|locked|active|isolated|offline|all-\w+|no-.*)",
    r"torchrun|python[\d.]* -m torch\.distributed\.(run|launch)": r"--(standalone|use[-_]env)",
}


@dataclass
class Unwrapped:
    """Holds a command without its wrappers, and what they were told."""

    words: list[str]
    # For each wrapper, by its first word: its options, in order. A flag's value is empty.
    options: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    image: str | None = None

    def given(self, wrapper: str, *names: str) -> list[str]:
        """Return the values that a wrapper was given for any of these options."""
        return [value for name, value in self.options.get(wrapper, []) if name in names]

    @property
    def is_python(self) -> bool:
        return bool(re.fullmatch(r"python[\d.]*", os.path.basename("".join(self.words[:1]))))

    @property
    def title(self) -> str:
        """Return the words that name the program, without its arguments, which may be secret."""
        count = 3 if self.words[1:2] == ["-m"] else 2 if self.is_python or self.words[:1] == ["ray"] else 1
        return " ".join(self.words[:count])

    @property
    def trains(self) -> int:
        """Return how sure it is that this is the training: 0 for not at all."""
        is_verl = any(map(_OF_VERL.search, self.words))
        is_distributed = "torchrun" in self.options or "ray" in self.options
        return (2 if is_verl else 0) + int(is_distributed)


def unwrap(command: list[str]) -> Unwrapped:
    """Take wrappers off the front of a command until none is left."""
    it = Unwrapped(list(command))
    while wrapper := _take_wrapper(it):
        if wrapper == "apptainer" and it.words:
            it.image = it.words.pop(0)
        while wrapper in ("env", "ray") and it.words and _ASSIGNMENT.match(it.words[0]):
            name, _, it.env[name] = it.words.pop(0).partition("=")
        if wrapper == "torchrun":
            python = [] if it.words and it.words[0] in _NO_PYTHON else ["python"]
            it.words = [word for word in python + it.words if word not in _NO_PYTHON]
            break
    if it.words[1:] and not known(it.words[0]) and re.fullmatch(r"-[mu]|.*\.py", it.words[1]):
        it.words[0] = "python"  # As in `$(which python) -m ...`.
    return it


def _take_wrapper(it: Unwrapped) -> str | None:
    words = it.words
    for count in (3, 2, 1):
        head = " ".join([os.path.basename(word) for word in words[:1]] + words[1:count])
        for pattern, flags in _WRAPPERS.items():
            if len(words) > count and re.fullmatch(pattern, head):
                name = "torchrun" if "torch" in head else head.split()[0].replace("singularity", "apptainer")
                del words[:count]
                it.options.setdefault(name, []).extend(_take_options(words, flags))
                return name
    return None


def _take_options(words: list[str], flags: str) -> list[tuple[str, str]]:
    options = []
    while words and words[0].startswith("-") and words[0] not in ("-m", "--module", *_NO_PYTHON):
        word = words.pop(0)
        if word == "--":
            break
        name, equals, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        if not equals and not re.fullmatch(flags, word) and words:
            value = words.pop(0)
        options.append((name.replace("_", "-"), value))
    words[:1] = ["-m"] if words[:1] == ["--module"] else words[:1]
    return options
