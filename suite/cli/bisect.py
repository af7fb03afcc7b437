"""`suite bisect`."""

from __future__ import annotations

import contextlib
import textwrap
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from suite.cli.main import Parser
from suite.config.overrides import key_of
from suite.errors import CannotJudgeError, UsageError
from suite.report import terminal, wording
from suite.runtime.launch import interrupt
from suite.runtime.launch.scratch import scratch
from suite.store import location
from suite.tools.bisect import commits, probe
from suite.tools.bisect.search import Bisection, Candidates, Found, Interpreters

USAGE = """suite bisect [--for KIND] GOOD BAD [OVERRIDE ...] [-- COMMAND]
       suite bisect [--for KIND] python=GOOD,...,BAD [OVERRIDE ...] [-- COMMAND]"""
REFUSED = {
    "matrix": "a search follows one case",
    "against": "every probe is compared with GOOD",
    "against_python": "every probe is compared with GOOD",
}


def main(arguments: list[str]) -> int:
    parser = Parser("bisect", usage=USAGE)
    parser.add_argument("words", nargs="*", metavar="OVERRIDE", help="as for `suite run`; out=DIR keeps the reports")
    kinds = [probe.WRONG, *probe.KINDS.values()]
    parser.add_argument("--for", dest="kind", choices=kinds, help="what to look for; by default, the gravest at BAD")
    parser.add_argument("--config-dir", "-cd", help="as for `suite run`")
    given, workdir = parser.parse_intermixed_args(arguments), Path.cwd()
    refs = [word for word in given.words if "=" not in word and not word.startswith("~")]
    overrides = [word for word in given.words if word not in refs]
    typed = {key_of(each): each.partition("=")[2] for each in overrides}
    if len(refs) != 2 and (refs or "python" not in typed):
        parser.error("give two commits, GOOD and BAD, or a list of interpreters as python=GOOD,...,BAD")
    for key in REFUSED.keys() & typed.keys():
        raise UsageError(f"{key} cannot be set here: {REFUSED[key]}.")
    passed_on = [f"--config-dir={given.config_dir}"] if given.config_dir else []
    passed_on += [each for each in overrides if refs or key_of(each) != "python"]

    interrupt.on_signals()
    try:
        with scratch() as folder, _candidates(refs, typed, passed_on, workdir, folder) as candidates:
            kept = typed.get("out") and Path(typed["out"]).expanduser() / f"bisect_{datetime.now():%Y-%m-%d_%H-%M-%S}"
            bisection = Bisection(candidates, typed, location.uri(workdir), workdir / (kept or folder), _say)
            found = bisection.run(given.kind)
            _show(found, candidates)
    except interrupt.Interrupted as error:
        raise CannotJudgeError(str(error)) from None
    return 1 if found else 0


def _candidates(
    refs: list[str], typed: dict[str, str], arguments: list[str], workdir: Path, folder: Path
) -> contextlib.AbstractContextManager[Candidates]:
    if refs:
        return commits.between(refs[0], refs[1], arguments, workdir, folder)
    return contextlib.nullcontext(Interpreters(typed["python"].split(","), arguments, workdir))


def _say(line: str, style: str = "") -> None:
    terminal.console().print(wording.clean(line), style=style)


def _show(found: Found | None, candidates: Candidates) -> None:
    if found is None:
        _say(f"\nNothing to find: no such failure shows at {candidates.label(candidates.bad)}", "green")
        return
    *skipped, bad = map(candidates.label, found.suspects)
    first, red = f"The first {candidates.noun} at which {found.case.title} is {found.symptom.kind}", "bold red"
    if skipped:
        _say(f"\n{first} is one of these {len(found.suspects)}:", red)
        _say("\n".join([*(f"  {label}  (could not be judged)" for label in skipped), f"  {bad}"]))
    else:
        _say(f"\n{first}: {bad}", red)
    checks = {each.check for each in wording.headlines(found.case) if probe.Symptom.of(each) != found.symptom}
    case = replace(found.case, findings=[each for each in found.case.findings if each.check not in checks])
    lines = [*wording.explanation(case), textwrap.indent(wording.log(case), "| "), f"run: {case.run_id}"]
    _say(textwrap.indent("\n".join(filter(None, lines)), "  "))
