"""A finished case as a folder. Jobs write it, and MLflow and the reports are fed from it, at once or later."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from suite.errors import UsageError
from suite.schema import migrations, storage
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import CaseVerdict

LARGEST_COUNT = 10_000_000
"""Beyond what a config allows. It keeps a damaged count from filling memory."""
LARGEST_PLAIN = 2 * 2**20
"""A record or baseline of more bytes is compressed. MLflow's pages can show a smaller one as it is."""
T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    verdict: CaseVerdict
    killed: bool = False
    problem: str = ""
    """Keeps the whole sweep from passing, whatever the case's own status."""
    promote: bool = False
    """`baseline.missing=record` asks for it to become the baseline."""
    uploaded: bool = False
    started: float | None = None
    """When the case began, in seconds since 1970, like `ended`."""
    ended: float | None = None
    format: int = 1


def _plausible(record: Record) -> bool:
    case = record.case
    counts = case.steps, case.world_size, record.setup.traits.batch_size or case.batch_size
    timed = all(0 < value < math.inf for value in [*record.timed.ratios, *record.timed.recent])
    return timed and all(0 < count <= LARGEST_COUNT for count in counts) and len(record.ranks) == case.world_size


@dataclass(frozen=True)
class CaseFolder:
    path: Path
    run_id: str | None = None
    """Set where the folder is a temporary copy of a run's artifacts."""

    @classmethod
    def of(cls, sweep: Path, number: int) -> CaseFolder:
        return cls(sweep / f"{number:03}")

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        """Of a long run, until the store holds them. Beside the folder, since all that is in it becomes an artifact."""
        return self.path.with_name(f"metrics-{self.path.name}.jsonl")

    def save(self, value: Result | Record | Baseline) -> None:
        text, before = storage.as_json(value), self._file(type(value))
        large = not isinstance(value, Result) and len(text) > LARGEST_PLAIN
        file = self._compressed(type(value)) if large else before
        storage.write_text(file, text)
        if file != before:
            before.unlink(missing_ok=True)

    def save_log(self, name: str, text: str) -> None:
        (self.path / "logs").mkdir(exist_ok=True)
        storage.write_text(self.path / "logs" / f"{name}.log", text)

    def result(self) -> Result | None:
        return self._load(Result)

    def record(self) -> Record | None:
        def with_result(content: storage.Content) -> storage.Content:
            return migrations.with_result(content, storage.plain(result)) if (result := self.result()) else content

        record = self._load(Record, with_result)
        if record and not _plausible(record):
            raise UsageError(f"{self._name(Record)} is damaged: a count or a step time is impossible.")
        return record

    def baseline(self) -> Baseline | None:
        """The one that the case was judged against."""
        return self._load(Baseline)

    @contextlib.contextmanager
    def judging(self) -> Iterator[None]:
        """Checks trust a record as the recorder made it. An edited one can have the right types and still trip them."""
        try:
            yield
        except (ArithmeticError, LookupError, ValueError) as error:
            raise UsageError(f"{self._name(Record)} is damaged: its values do not fit together ({error!r}).") from None

    def _load(self, kind: type[T], *complete: Callable[[storage.Content], storage.Content]) -> T | None:
        file = self._file(kind)
        return storage.load(file, kind, name=self._name(kind), complete=complete) if file.exists() else None

    def _file(self, kind: type) -> Path:
        compressed = self._compressed(kind)
        return compressed if compressed.exists() else compressed.with_suffix("")

    def _compressed(self, kind: type) -> Path:
        return self.path / f"{kind.__name__.lower()}.json{storage.GZIP}"

    def _name(self, kind: type) -> str:
        return f"{self._file(kind).name} of run {self.run_id}" if self.run_id else str(self._file(kind))
