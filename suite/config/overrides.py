"""Overrides as people type them, made safe for Hydra's grammar and expanded into cases."""

from __future__ import annotations

import itertools
import math
import re
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from suite.config.schema import GROUPS, MOST_CASES
from suite.errors import UsageError

ARGUMENTS = "model.args", "model.reference_args", "model.resume_args", "model.miniature_args"
VERBATIM = {"data.root", "baseline.dir", "out", "model.command", *ARGUMENTS, "hydra.run.dir", "hydra.sweep.dir"}
SWEEPABLE = {"python", "against", "against_python", "model.file"}
"""Verbatim too, but a sweep splits them at commas."""


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(overrides: list[str], key: str) -> str | None:
    """As it was last typed, without its quotes."""
    values = [each.partition("=")[2].strip("'\"") for each in overrides if key_of(each) == key]
    return values[-1] if values else None


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def uninterpolated(text: str) -> str:
    """So that a shell's `${NAME}` passes through OmegaConf."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def for_hydra(override: str) -> str:
    """Quote a path or ref, which Hydra would refuse (`HEAD~1`) or read as a number (`1234e56`)."""
    prefix, equals, value = override.partition("=")
    key = key_of(override)
    if key.startswith("strategy.fleet.") and prefix == key:  # only the ranks' Paddle knows which there are
        return for_hydra(f"++{override}")
    if key == "model.command" and equals and not re.fullmatch(r"null|'(\\.|[^'])*'|\"(\\.|[^\"])*\"", value):
        return f"{prefix}={quoted(uninterpolated(value))}"
    if key in GROUPS and re.fullmatch(r"nan|inf|[\d.e]+", value):
        return f"{prefix}={quoted(value)}"  # an option's name, not a number
    if key not in VERBATIM | SWEEPABLE and not value.isascii() and not re.search(r"[{'\"]", value):
        # Hydra's grammar takes only ASCII outside quotes.
        words = re.sub(r"[^,()\[\]]+", lambda word: word[0] if word[0].isascii() else quoted(word[0].strip()), value)
        return f"{prefix}={words}"
    already = re.fullmatch(r"null|'.*'|\".*\"", value) or (key in ARGUMENTS and value.startswith("["))
    return f"{prefix}={quoted(value)}" if equals and key in VERBATIM | SWEEPABLE and not already else override


def expand(overrides: list[str], sweep: bool, parser: OverridesParser) -> list[list[str]]:
    """One list of overrides for each case. Of two overrides of one key, the later holds."""
    choices = [_choices(each, sweep, parser) for each in {key_of(each): each for each in overrides}.values()]
    check_size(math.prod(map(len, choices)))
    return [list(case) for case in itertools.product(*choices)]


def check_size(cases: int) -> None:
    if cases > MOST_CASES:
        raise UsageError(f"The sweep has more than {MOST_CASES} cases, which is the limit. Split it.")


def _choices(override: str, sweep: bool, parser: OverridesParser) -> list[str]:
    prefix, _, value = override.partition("=")
    if key_of(override) in SWEEPABLE and sweep and not Path(value).exists() and value[:1] not in "'\"":
        return [f"{prefix}={part}" for part in value.split(",")]
    try:
        parsed = parser.parse_overrides([for_hydra(override)])[0]
    except HydraException:
        raise UsageError(f"{override} is not an override. Write key=value, and quote a value with symbols.") from None
    if not parsed.is_sweep_override():
        return [override]
    if not sweep:
        raise UsageError(f"{override} has several values. Add -m to sweep over them, or quote the value.")
    if not parsed.is_discrete_sweep():
        raise UsageError(f"{override}: a sweep takes a list of values, range(...) or glob(...).")
    return [f"{prefix}={each}" for each in itertools.islice(parsed.sweep_string_iterator(), MOST_CASES + 1)]
