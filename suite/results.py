"""A finished case as a folder. Jobs write it, and MLflow and the reports are fed from it, at once or later."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from suite import storage
from suite.baseline import Baseline
from suite.record import Record
from suite.verdict import CaseVerdict


@dataclass(frozen=True)
class Result:
    verdict: CaseVerdict
    killed: bool = False
    problem: str = ""
    """Keeps the whole sweep from passing, whatever the case's own status."""
    promote: bool = False
    """`baseline.missing=record` asks for it to become the baseline."""
    uploaded: bool = False
    format: int = 1


@dataclass(frozen=True)
class CaseFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    def save(self, value: Result | Record | Baseline) -> None:
        storage.save(self._file(type(value)), value)

    def save_log(self, name: str, text: str) -> None:
        (self.path / "logs").mkdir(exist_ok=True)
        storage.write_text(self.path / "logs" / f"{name}.log", text)

    def result(self) -> Result | None:
        return storage.load(self._file(Result), Result) if self._file(Result).exists() else None

    def record(self) -> Record | None:
        return storage.load(self._file(Record), Record) if self._file(Record).exists() else None

    def baseline(self) -> Baseline | None:
        """The one that the case was judged against."""
        return storage.load(self._file(Baseline), Baseline) if self._file(Baseline).exists() else None

    def _file(self, kind: type) -> Path:
        return self.path / f"{kind.__name__.lower()}.json"
