"""Keeps passwords and tokens out of all that outlasts a run. Only the launches see them.

A secret is found by its name: that of a flag, a variable or a config key. Once found, it is known by its value too,
wherever a script prints it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
SHORT = 6
"""A shorter secret is masked only as a whole word, or it would eat into every other word."""
LONG = 500
found: set[str] = set()
"""The secrets of every config that this process has seen."""

_ISSUER = "api|access|auth|bearer|refresh|session|private|licen[cs]e|signing|encryption|hf|hub|github|gitlab|wandb|db"
_VOCABULARY = (
    "pad|padding|[bes]os|eo[dt]|unk|oov|sep|cls|class|mask|blank|start|end|stop|special|first|last|next|new|image|video|"
    "audio|lang|prefix|suffix|placeholder|max|min|num|per|by"
)
_ABOUT_ONE = "file|path|dir|name|env|var|type|mode|len|length|size|ratio|rate|prob|stdin|(?<!key_)ids?"
_ANY = ".*"
_NOT_A_COUNT = r"(?![\d.e-]{1,5}$|[<\[].*[>\]]$).*"
_RANDOM = r"(?=.*\d)(?=.*[a-z])[\w+/=-]{16,}"
_NAMES = {
    f".*_({_ABOUT_ONE})|(old)?pwd": None,
    ".*(passw(or)?d|pass_?phrase|secret|credential|authorization|api_?key)s?|.*_pwd|sshpass": _ANY,
    rf"(.*_)?(password|passwd|secrets?|credentials|({_ISSUER})_?(token|keys?|pass))(_.*)?": _NOT_A_COUNT,
    f"(.*_)?({_VOCABULARY})_?token": None,
    ".*token|pass": _NOT_A_COUNT,
    "(.*_)?(key|pass|pat|auth|[as]k|sig|signature|cookie)|(.*_)?token_.*": _RANDOM,
}
"""The first to fit a name says which of its values are secret: a random `--key` is, and `--label_key text` is not."""
_NO_SECRET = re.compile(r"\s*|true|false|yes|no|on|off|none|null|[01]|\*+|(?-i:\$[A-Z_\d]+)|\$[({].*", re.I | re.S)

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_NAMED = re.compile(
    r"""(?<![\w.-])(?: (--?\w[\w.-]{0,99}) (?:(?:\s|\\\n){1,99} | ['"]?,\s*) (?!['"]?-|[\s|&;<>\\])  # --token x
                     | (sshpass)\s+-p\s*
                     | (?<!://) ([\w.-]{1,100}) (?:= | \\?['"]?[ ]?:[ ]*(?:(?:Bearer|Basic|Token)[ ])?) )  # token=x
    """,
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""\\".*?\\" | (?:'[^'\n]*' | "(?:[^"\\\n]|\\.)*") (?:"'"'[^'\n]*' | '[^'\s]*' | "[^"\s]*" | \w+)*
      | (?: (?! && | [,;&|](?:[\w.]+[=:]|-) | [,;&|)\]}]{1,9}(?:[\s'"]|$) ) (?:\\[^"] | [^\s'"\\] | ['"](?=\w)) )+""",
    re.VERBOSE,
)
"""A quoted word, or a bare one up to whatever ends it in a shell, a list or a query."""
_USER = re.compile(r"(?<=://)[^\s/:]*:(?!\d+/)((?:(?!://)\S)*)@|(?<=://)([^\s/]+)@")
"""user:password@, whatever the password holds, or token@."""
_QUERY = re.compile(r"""[?&;][\w-]*(?:password|pwd|token|secret|key)=[^\s&;'"]+""", re.IGNORECASE)


@functools.lru_cache(4096)
def _values_under(name: str) -> re.Pattern[str] | None:
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    values = next((values for names, values in _NAMES.items() if re.fullmatch(names, words)), None)
    if name.startswith("-") and words == "pwd":  # the variable is the working directory
        values = _ANY
    return re.compile(values, re.IGNORECASE | re.DOTALL) if values else None


def _is_secret(name: str, value: str) -> bool:
    values = _values_under(name)
    return bool(values and values.fullmatch(value) and not _NO_SECRET.fullmatch(value))


def _named_in(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each secret starts and ends, with its quotes, and what it is without them."""
    for user in _USER.finditer(text):
        if user[1] and not _NO_SECRET.fullmatch(user[1]):
            yield *user.span(1), user[1]
        elif user[2] and re.fullmatch(_RANDOM, user[2], re.IGNORECASE):
            yield *user.span(2), user[2]
    read = 0
    for named in _NAMED.finditer(text):
        name = next(filter(None, named.groups()))
        if named.start() >= read and _values_under(name) and (spelled := _VALUE.match(text, named.end())):
            value = spelled[0].replace('\\"', '"') if spelled[0].startswith('\\"') else spelled[0]
            with contextlib.suppress(ValueError):
                value = " ".join(shlex.split(value)) if len(value) < LONG else value
            read = spelled.end() if len(value) >= LONG else read  # or a long line would be read once for each name
            if _is_secret(name, value):
                yield *spelled.span(), value


def _cut(text: str, secrets: Iterable[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, _ in sorted(secrets):
        pieces += [text[done:start], MASK] if start >= done else []
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _each_value(content: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """`change` is given each plain value after its name: its dotted key, or the flag before it in a list."""
    if isinstance(content, dict):
        return {key: _each_value(each, change, f"{name}.{key}".lstrip(".")) for key, each in content.items()}
    if isinstance(content, list | tuple):
        return [_word(before, each, change, name) for before, each in itertools.pairwise(["", *content])]
    return change(name, content)


def _word(before: Any, word: Any, change: Callable[[str, Any], Any], name: str) -> Any:
    """One of a list of arguments, which is whole however many spaces it holds."""
    flag, equals, value = str(word).partition("=")
    if not _FLAG.fullmatch(flag):
        return _each_value(word, change, before if _FLAG.fullmatch(str(before)) else name)
    return f"{flag}={change(flag, value)}" if equals else word


def _by_name(name: str, value: Any, seen: set[str]) -> Any:
    if isinstance(value, str | int) and _is_secret(name, str(value)):
        seen.add(str(value))
        return MASK
    if not isinstance(value, str):
        return value
    secrets = list(_named_in(value))
    seen.update(secret for _, _, secret in secrets)
    return _cut(value, secrets)


def concealed(config: Any) -> Any:
    """A config, a command or its words, without secrets. Two that differ only in their secrets become equal."""
    config = _each_value(config, functools.partial(_by_name, seen=found))
    # `--login $HF_TOKEN` gives no name. A password such as `test` may be an ordinary setting too, and stays there.
    hidden = list(filter(_unmistakable, secrets()))
    return _each_value(config, lambda _, value: masked(value, hidden) if isinstance(value, str) else value)


def _unmistakable(secret: str) -> bool:
    return len(secret) >= (16 if re.fullmatch(r"[a-z_]+|[\d.]+", secret) else SHORT)


def secrets() -> list[str]:
    """Those found and the environment's, each as a URI, JSON or Python's `repr` would spell it, the longest first."""
    return _spellings(frozenset(found), frozenset(os.environ.items()))


@functools.lru_cache(1)
def _spellings(known: frozenset[str], environment: frozenset[tuple[str, str]]) -> list[str]:
    seen = set(known)
    for name, value in environment:
        _by_name(name, value, seen)
        if name.startswith("MLFLOW_"):  # the store's own are secret whatever they look like
            seen.update(each for groups in _USER.findall(value) for each in groups)
            seen.update([value] if name.endswith("_KEY") else [])
    seen |= {unquote(each) for each in seen} | {line for each in seen for line in each.split() if len(line) > 20}
    paths = {each for each in seen if each.startswith("/") and os.path.lexists(each)}  # of a file that holds one
    spellings = {
        each
        for secret in seen - paths
        for each in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(os.fsencode(secret), safe=""))
    }
    return sorted(filter(str.strip, spellings), key=len, reverse=True)


def masked(text: str, hidden: list[str]) -> str:
    for secret in hidden:
        whole_word = rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
        text = text.replace(secret, MASK) if len(secret) >= SHORT else re.sub(whole_word, MASK, text)
    return text


def without_named(text: str) -> str:
    """For a secret that a script read from a file of its own. `token=args.token` in a traceback is none."""
    return _cut(text, (each for each in _named_in(text) if len(each[2]) >= SHORT and re.search(r"\d", each[2])))


def without_credentials(text: str) -> str:
    """With the user, password and token of every URI left out."""
    return _QUERY.sub("", _USER.sub("", text))


def redacted(text: str) -> str:
    return without_named(masked(without_credentials(text), secrets()))


def scrubbed(content: dict[str, Any]) -> dict[str, Any]:
    """A record, baseline or verdict as JSON holds it. Names, digests and statuses have no spaces, and must survive."""
    content = content | {key: concealed(content[key]) for key in ("case", "settings", "command") if key in content}
    in_prose = [each for each in secrets() if len(each) >= SHORT]
    in_names = list(filter(_unmistakable, in_prose))

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return without_named(masked(value, in_prose)) if " " in value else masked(value, in_names)
        if isinstance(value, dict):
            return scrubbed(value) if "command" in value else {key: walk(each) for key, each in value.items()}
        return list(map(walk, value)) if isinstance(value, list) else value

    done = "case", "settings", "ranks", "reruns", "trace", "packed", "comparisons"  # the rest of these are numbers
    return {key: value if key in done else walk(value) for key, value in content.items()}
