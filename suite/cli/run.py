"""`suite run`: a Hydra application that owns its exit status."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from suite.cli import stale
from suite.cli.main import Parser
from suite.config import tree
from suite.runtime.launch.servers import Servers

if TYPE_CHECKING:
    from suite.config.composer import Composer

OTHER_SERVER = "python=", "device=virtual", "launcher.host="


def main(arguments: list[str]) -> int:
    return sweep("run", arguments, defaults=[], missing="ignore")


def sweep(command: str, arguments: list[str], defaults: list[str], missing: str) -> int:
    parser = _parser(command)
    given = parser.parse_intermixed_args(arguments)
    typed = [*defaults, *given.overrides]
    showing = given.help or given.hydra_help or given.cfg or given.info
    with contextlib.closing(Servers()) as servers:
        if not showing and not any(each.startswith(OTHER_SERVER) for each in typed):
            servers.start_usual()

        from suite.config.composer import Composer  # Paddle is imported meanwhile

        composer = Composer(tree.working(Path.cwd()), given.config_dir)
        if showing:
            return _show(composer, typed, parser, given)
        first, *rest = composer.sweep(typed, given.multirun or command == "gate")
        stale.clear_typed(first)  # a matrix's row may name `out`, and so may a config file
        case, _ = composer.case(first)
        stale.clear([case.out])
        if not case.model.options.get("command"):
            servers.local(case)

        from suite.gate.command import composed

        cases = [composed(composer, row) for row in [first, *rest]]
        servers.keep_only([case for case, _ in cases])

        from suite.gate import prepare, sweep
        from suite.report import progress, terminal

        request = prepare.Request(composer, cases, missing, given.config_dir, typed)
        verdict, out = sweep.run(request, servers, progress.Display())
    terminal.show(verdict, out)
    return verdict.exit_status


def _parser(command: str) -> Parser:
    parser = Parser(command, add_help=False)
    parser.add_argument("overrides", nargs="*", help="key=value, as in Hydra")
    parser.add_argument("--help", "-h", action="store_true", help="the config groups and every key")
    parser.add_argument("--hydra-help", action="store_true", help="Hydra's own groups, and these flags")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over values such as seed=1,2,3")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="show the config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("--package", "-p", help="with --cfg, show one package")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=topics, help="show how Hydra composes")
    parser.add_argument("--config-dir", "-cd", help=f"where your own groups are, if not in {tree.USER_CONFIG}/")
    return parser


def _show(composer: Composer, typed: list[str], parser: Parser, given: argparse.Namespace) -> int:
    if given.hydra_help:
        options = (f"{group}: {', '.join(composer.options(group))}" for group in composer.groups("hydra"))
        print(parser.format_help(), *options, sep="\n")
        return 0
    flags = ["--help"] if given.help else ["--cfg", given.cfg] if given.cfg else ["--info", given.info]
    flags += ["--resolve"] if given.resolve and (given.help or given.cfg) else []
    flags += ["--package", given.package] if given.package else []
    print(composer.shown(flags, typed), end="")
    return 0
