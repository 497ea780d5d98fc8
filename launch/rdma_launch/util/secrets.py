"""What a secret is. Whatever must not store or show one asks here.

A secret is told by its name together with its value, as in `JUDGE_API_KEY=…`, or by its shape, as a token of Hugging
Face's or the password in a URL is. A name alone is not enough: `max_token=4096` and `HF_TOKEN=$(cat file)` hold none.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ..errors import LaunchError

HIDDEN = "(hidden)"

# Names, as lower-case words joined by `_`.
_HINT = re.compile(r"(?i)token|secret|pass|pwd|credential|auth|cookie|key|pat(?!h)|jwt|sig|dsn")
_PASSWORD_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|authorization|cookie"
    r"|(api|access|secret|private|wandb|license|account|subscription)_?keys?(_id)?)$"
)
_TOKEN_NAME = re.compile(r"(token|(^|_)(pass|pwd|auth|pat|jwt))$")
_OF_A_MODEL = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|image|video|audio|think|answer|max|min|num|per"
    r"|first|second|last|next|new|forward|backward)_(token|pass)$"
)
_KEY_OF_A_FIELD = re.compile(
    r"(^|_)(prompt|response|reward|metric|score|sort|cache|image|video|messages|tools|label|answer|input|output|text"
    r"|column|partition|primary|public|fn)_key$"
)
_MENTIONS_ONE = re.compile(r"(^|_)(keys?|tokens?|secrets?|passw(or)?ds?|credentials?|auth|sig|signature|dsn)(_|$)")
_DESCRIBES_ONE = re.compile(r"(^|_)(ids?|names?|public)(_|$)")

# Values.
_STANDS_FOR_NONE = re.compile(
    r"(?i)[-+]?([0-9]{1,7}|[0-9]*\.[0-9]+)(e[-+]?[0-9]{1,3})?|true|false|yes|no|on|off|null|none|empty|dummy|unused|auto|default|required"
    r"|basic|bearer|token|oauth2?|x+|\W*|<.*|\[.*\]|\(hidden.*"
)
_REFERENCE = re.compile(r"\$[({]|`|^(\w+ )?\$([A-Z_][A-Z0-9_]*|[a-z_]+|[0-9])($|/)")
_PATH_OR_URL = re.compile(r"(~|\.\.?)?/|\w+://|[\w./-]+\.(txt|json|ya?ml|pem|key|env|py|sh)$")
_BASE64 = re.compile(r"(?=.*[A-Z].*[A-Z].*[A-Z].*[A-Z])(?=.*[0-9+])[A-Za-z0-9+/]{40,200}={0,2}")
_WORD = r"(?:[A-Za-z][a-z]{0,14}(?:[0-9]{1,2}[a-z]?)?|[0-9]{1,3})"
_IDENTIFIER = re.compile(rf"_?{_WORD}(?:[_.@]{_WORD})*|{_WORD}(?:[_.@-]{_WORD})*(?:/{_WORD}(?:[_.@-]{_WORD})*)+")
_RANDOM = re.compile(r"(?=[A-Za-z]{0,9}[0-9])[A-Za-z0-9]{10}")

# Text. In each shape, the last group is the secret.
_SHAPES = re.compile(
    r"\b((?:hf_[A-Za-z0-9]{30}|gh[opsur]_\w{30}|github_pat_\w{30}|glpat-[\w-]{20}|wandb_v1_\w{20}|AIza[\w-]{35}"
    r"|(?:sk|xox[abps])-(?=[\w-]{20})[\w-]{0,60}?[A-Za-z0-9]{12}|A[KS]IA[A-Z0-9]{16})[\w-]*|eyJ[\w-]{15,}\.[\w.-]{20,})"
    r"|://[^/\s:@]{0,200}:(?![0-9]{1,5}[,;?#\"'])([^/\s]{1,2000})@(?!sha256:)"
    r"|://(\w{32,200})@"
    r"|\bBearer ((?=[\w.~+/-]{0,200}[0-9])[\w.~+/-]{8,}=*)"
    r"|\blogin (?:--relogin )?([0-9a-f]{40})\b"
    r"|hooks\.slack\.com/services/([\w/]{20,})"
    r"|PRIVATE KEY-----((?:\s|\\n)[A-Za-z0-9+/=\s\\]{40,})"
)
_NAMED = re.compile(r"""(?<![\w.-])(?:(--[\w.-]{1,200}) +|([\w.-]{1,200})(?:\\?["'])?( ?[=:] ?))""")
_VALUE = re.compile(
    r"""(?:b?\\?(?P<quote>["']))?(?P<scheme>(?i:bearer|basic|token) )?"""
    r"""(?P<value>(?(quote)(?:(?!\\?(?P=quote)).){1,4000}"""
    r"""|(?:[^\s,;&"'`)}\]]|[,&](?![\s&]|$|[\w.-]{1,80}[=:])){1,4000}))"""
)
# A shorter value would be found in any text.
_SHORTEST_SOUGHT, _SHORTEST_WORD_SOUGHT = 6, 8
_LONGEST_WORD = 200

CARRIER_PREFIX = "RDMA_LAUNCH_WITHHELD_"
MARK = re.compile(r"<not stored: ([A-Za-z_][A-Za-z0-9_]*)>")
# W&B and the Hub also find these in the home folder, so a job may well do without them.
LOGINS = ("WANDB_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class Span(NamedTuple):
    """Says where a secret stands in a text, with the name that it has there, if any."""

    start: int
    end: int
    name: str = ""


def is_secret(name: str, value: str) -> bool:
    """Return whether the value of this variable, key, option or header is a secret as a whole."""
    if not _HINT.search(name) or _holds_none(value):
        return False
    words = _words_of(name)
    if _PASSWORD_NAME.search(words):
        return True
    if _TOKEN_NAME.search(words) and not _OF_A_MODEL.search(words):
        return not value.isdigit()
    if _KEY_OF_A_FIELD.search(words) or _DESCRIBES_ONE.search(words) or re.search(r"\s", value):
        return False
    if re.search(r"(^|_)key$", words):
        return len(value) >= _SHORTEST_WORD_SOUGHT and not _IDENTIFIER.fullmatch(value)
    return bool(_MENTIONS_ONE.search(words) and _RANDOM.search(value) and not value.isdigit())


def find_secrets(text: str, name: str = "") -> list[Span]:
    """Return the secrets in a text, in order and without overlaps. `name` is that of the text as a whole."""
    if name and is_secret(name, text):
        return [Span(0, len(text), name)]
    return _merged([*_named_in(text), *_shaped_in(text)])


def named_words(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pair each word of a command line with the option before it, which names it."""
    for before, word in zip(["", *words], words):
        follows_an_option = re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("--")
        yield before if follows_an_option else "", word


def secrets_among(named: Iterable[tuple[str, str]]) -> set[str]:
    """Return the secrets in these names and values. `Bearer abc` gives `abc` too, which a program may print alone."""
    found: set[str] = set()
    for name, text in named:
        found.update(text[span.start : span.end] for span in find_secrets(text))
        if is_secret(name, text):
            found.add(text)
            if _words_of(name).endswith(("authorization", "auth")):
                found.add(text.rpartition(" ")[2])
    return found


def excerpt(text: str, start: int, end: int) -> str:
    """Return a slice without the words that it would cut: a part of a secret could no longer be told."""
    part = text[start:end]
    if 0 < start < len(text) and not text[start - 1].isspace():
        part = re.sub(rf"^\S{{1,{_LONGEST_WORD}}}(?=\s)", "", part)
    if end < len(text) and not text[end].isspace():
        part = re.sub(rf"(?<=\s)\S{{1,{_LONGEST_WORD}}}\Z", "", part)
    return part


class Redactor:
    """Hides secrets in text that is to be shown: those whose values are known, and those that the text gives away."""

    def __init__(self, known: Iterable[str] = (), blank: str = HIDDEN) -> None:
        self._blank = blank
        forms = {form for secret in known for form in _printed_forms(secret)}
        self.sought = sorted(filter(_can_be_sought, forms))

    def text(self, text: str) -> str:
        """Return the text with each secret blanked."""
        spans = find_secrets(text)
        for secret in self.sought:
            if secret in text:
                # A password that is a word must not blank the longer words that hold it.
                pattern = rf"(?<![A-Za-z]){secret}(?![A-Za-z])" if _is_a_word(secret) else re.escape(secret)
                spans += [Span(*found.span()) for found in re.finditer(pattern, text)]
        for span in reversed(_merged(spans)):
            text = text[: span.start] + self._blank + text[span.end :]
        return text

    def data(self, value: Any) -> Any:
        """Return a copy of JSON's values with every text redacted."""
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _words_of(name: str) -> str:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return "_".join(words).lower()


def _holds_none(value: str) -> bool:
    """Return whether it is a switch, a count or a special token, or only says where a secret is."""
    if _STANDS_FOR_NONE.fullmatch(value.strip()) or _REFERENCE.search(value):
        return True
    if re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value) and re.search(r"_(KEY|TOKEN|SECRET|PASSWORD)$", value):
        return True  # The name of a variable.
    return bool(_PATH_OR_URL.match(value)) and not _BASE64.fullmatch(value)


def _shaped_in(text: str) -> Iterator[Span]:
    for found in _SHAPES.finditer(text):
        group = found.lastindex or 0
        if not (_REFERENCE.search(found[group]) or found[group].startswith(("<", HIDDEN))):
            yield Span(*found.span(group))


def _named_in(text: str) -> Iterator[Span]:
    """Find `NAME=value`, `--name value` and `"name": "value"`, as in a shell, a URL, a header or a printed config."""
    end = 0
    for named in _NAMED.finditer(text) if _HINT.search(text) else ():
        name = named[1] or named[2]
        found = _VALUE.match(text, named.end()) if named.start() >= end and _HINT.search(name) else None
        if not found:
            continue
        value = found["value"]
        if not (found["quote"] or found["scheme"]):
            assigned = named[1] or (named[3] == "=" and (name.isupper() or name.startswith("--")))
            # Elsewhere a plain word is prose or code, as in `bad token: expected` and `key=config.key`.
            if re.search(r"^[-={]|[(\[]", value) or (not assigned and _is_code(value)):
                continue
        if is_secret(name, value):
            end = found.end()
            yield Span(*found.span("value"), name)


def _is_code(value: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(value.rstrip(".:"))) and not re.search(r"[0-9]", value)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=lambda it: (it.start, -it.end, not it.name)):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def _printed_forms(secret: str) -> Iterator[str]:
    yield from (secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1])
    yield from (quote(secret, safe="", errors="replace"), unquote(secret))
    # Logs are shown line by line.
    yield from (line.strip() for line in secret.splitlines() if len(line) >= 2 * _SHORTEST_WORD_SOUGHT)


def _is_a_word(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}", text))


def _can_be_sought(text: str) -> bool:
    return len(text) >= (_SHORTEST_WORD_SOUGHT if _is_a_word(text) else _SHORTEST_SOUGHT)


def mark(name: str) -> str:
    """Return what the run folder has in place of a secret that the job file gives.

    The value travels in the job's environment, under this name with CARRIER_PREFIX, and is put back in the plan that
    the agents get.
    """
    return f"<not stored: {name}>"


def look_up(name: str, environ: Mapping[str, str]) -> str | None:
    """Return the secret that `submit` sent along, or else the one that the user has exported."""
    return environ.get(CARRIER_PREFIX + name, environ.get(name))


def restored(text: str, environ: Mapping[str, str], in_hydras_quotes: bool = False) -> str:
    """Return the text with each secret in the place of its mark."""

    def secret(found: re.Match[str]) -> str:
        value = look_up(found[1], environ)
        if value is None:
            message = f"the secret {found[1]} is not stored with the job, and its environment lacks it"
            raise LaunchError.of(message, f"Export {found[1]}, and start the job again.")
        if not in_hydras_quotes:
            return value
        # There a backslash is plain text, except before a quote.
        ends = r"'|\Z" if text.startswith("'", found.end()) else "'"
        return re.sub(rf"(?<!\\)(\\*)({ends})", lambda it: it[1] * 2 + ("\\'" if it[2] else ""), value)

    return MARK.sub(secret, text)


def restored_by_bash(quoted: str) -> str:
    """Return a word in single quotes with each mark made the variable that it names."""
    return MARK.sub(lambda found: f"'\"${{{CARRIER_PREFIX}{found[1]}-${{{found[1]}?}}}}\"'", quoted)
