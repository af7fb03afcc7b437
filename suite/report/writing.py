"""The reports that `out` receives."""

from __future__ import annotations

import json
from pathlib import Path

from suite.schema import storage
from suite.schema.results import CaseFolder
from suite.schema.verdict import Verdict

NAMES = "report.md", "junit.xml", "report.html", "verdict.json"


def clear(out: Path) -> None:
    """An earlier run's verdict must never be taken for this one's."""
    for name in NAMES:
        (out / name).unlink(missing_ok=True)


def write(out: Path, verdict: Verdict, folders: list[CaseFolder]) -> list[Path]:
    from suite.report import html, junit, markdown  # not before the ranks have started

    as_json = json.dumps(storage.plain(verdict), indent=1, allow_nan=False) + "\n"
    texts = markdown.render(verdict), junit.render(verdict), html.render(verdict, folders), as_json
    out.mkdir(parents=True, exist_ok=True)
    for name, text in zip(NAMES, texts, strict=True):
        storage.write_text(out / name, text)
    return [out / name for name in NAMES]
