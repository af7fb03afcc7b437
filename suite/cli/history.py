"""`suite history`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from suite.cli.main import Parser, with_out_flag
from suite.errors import UsageError, suggestion
from suite.schema import storage
from suite.store.tracker import Tracker
from suite.tools.history import past_runs, series, trends
from suite.tools.history.series import PastRun
from suite.vcs import git

FORMATS = ".svg", ".png", ".pdf"
MOST_COMMITS = 1000


def main(arguments: list[str]) -> int:
    parser = Parser("history")
    parser.add_argument("filters", nargs="*", metavar="KEY=VALUE", help="a config key, or paddle; commas list values")
    parser.add_argument("--out", type=Path, default="outputs", help=f"a folder, or a file ending in {FORMATS}")
    parser.add_argument("--ref", help="the branch whose history is shown; by default HEAD")
    parser.add_argument("--last", type=int, default=200, metavar="N", help="commits in a series (%(default)s)")
    parser.add_argument("--dirty", action="store_true", help="count runs with uncommitted changes towards their commit")
    given = parser.parse_intermixed_args(with_out_flag(arguments))
    if not 1 <= given.last <= MOST_COMMITS:
        parser.error(f"--last must be from 1 to {MOST_COMMITS}")
    if malformed := [each for each in given.filters if "=" not in each]:
        parser.error(f"{malformed[0]} is not a filter such as model=mnist_cnn")
    plot = given.out if given.out.suffix.lower() in FORMATS else given.out / "history.svg"
    storage.require_folder(plot.parent)
    workdir = Path.cwd()
    ancestry = git.ancestry(workdir, git.require_commit(workdir, given.ref) if given.ref else "HEAD", 1_000_000)[::-1]

    runs = _filtered(Tracker.here().do(past_runs.runs), given.filters)
    reasons = _reasons_to_leave_out(runs, set(ancestry), given.dirty, workdir)
    found = series.over_commits([run for run, why in zip(runs, reasons, strict=True) if not why], ancestry, given.last)
    trends.show(found)
    print("" if found else f"There is no run to show{' for ' * bool(given.filters)}{' '.join(given.filters)}.")
    if left_out := Counter(filter(None, reasons)):
        print(f"Runs left out: {', '.join(f'{number} {why}' for why, number in left_out.most_common())}.")
    if found:
        plot.parent.mkdir(parents=True, exist_ok=True)
        if given.out == Path(parser.get_default("out")):
            git.ignore(plot.parent, [plot.name])
        drawn = trends.plot(found, plot)
        print(f"Plot: {plot}" + (f" ({drawn} of {len(found)} series)" if drawn < len(found) else ""))
    return 0


def _filtered(runs: list[PastRun], filters: list[str]) -> list[PastRun]:
    keys = {"paddle"}.union(*(run.params for run in runs))
    for key, _, values in (each.partition("=") for each in filters):
        if runs and key not in keys:
            raise UsageError(f"No run has the key {key}.{suggestion(key, keys)}")
        wanted = values.lower().replace("null", "none").split(",")
        runs = [run for run in runs if (run.paddle if key == "paddle" else run.params.get(key, "")).lower() in wanted]
    return runs


def _reasons_to_leave_out(runs: list[PastRun], ancestry: set[str], dirty: bool, workdir: Path) -> list[str]:
    # Only a whole clone of the runs' own repository can tell that a commit is on another branch.
    whole = git.ask(workdir, "rev-parse", "--is-shallow-repository") == "false"
    can_tell = whole and any(run.commit in ancestry for run in runs)

    def reason(run: PastRun) -> str:
        if run.dirty and not dirty:
            return "with uncommitted changes (--dirty counts them)"
        return "not on this branch (--ref picks another)" if can_tell and run.commit not in ancestry else ""

    return [run.flaw or reason(run) for run in runs]
