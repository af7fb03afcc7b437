"""Records, baselines and results as JSON files with a format number."""

from __future__ import annotations

import functools
import gzip
import json
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError

from suite.errors import UsageError
from suite.redaction import scrubbed
from suite.schema import migrations

GZIP = ".gz"
Content = dict[str, Any]
T = TypeVar("T")


MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {
    "Baseline": [migrations.baseline_2, migrations.any_3, migrations.baseline_4],
    "Record": [migrations.record_2, migrations.any_3, migrations.record_4],
}
"""By class: the function that turns format 1 into 2, then 2 into 3, and so on. Other classes are in format 1."""


def newest(kind: type) -> int:
    """The format in which files of this class are written."""
    return 1 + len(MIGRATIONS.get(kind.__name__, ()))


FORMAT = 1 + max(map(len, MIGRATIONS.values()))
"""What a reader must know to open all of a run's artifacts."""


@functools.cache
def adapter(kind: type, **config: Any) -> TypeAdapter[Any]:
    """For lists of `kind`: a bare dataclass takes no config, and inside a list it inherits this one."""
    kinds: Any = GenericAlias(list, kind)
    keeping_nan = {"ser_json_inf_nan": "constants"}
    return TypeAdapter(kinds, config=cast(ConfigDict, keeping_nan | config))


def plain(value: Any) -> dict[str, Any]:
    """A dataclass as dicts and lists, without its secrets."""
    kind: type = type(value)
    return scrubbed(adapter(kind).dump_python([value], mode="json")[0])


def require_folder(out: Path) -> None:
    """That it is one which can be written to, or can become one."""
    nearest = next(path for path in [out.absolute(), *out.absolute().parents] if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"out={out} is not a folder that can be written to.")


def write_text(path: Path, text: str) -> None:
    """Replace a file in one move, so that a full disk or a kill never leaves half of one."""
    partial, content = path.with_name(f".{path.name}.partial"), text.encode(errors="backslashreplace")
    try:
        partial.write_bytes(gzip.compress(content, compresslevel=4) if path.suffix == GZIP else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_json(value: Any) -> str:
    return json.dumps(plain(value) | {"format": newest(type(value))})


def save(path: Path, value: Any) -> None:
    write_text(path, as_json(value))


def _read(path: Path, max_bytes: int, name: str) -> bytes:
    """A compressed file is held to the limit as it unpacks."""
    content = bytearray()
    with gzip.open(path) if path.suffix == GZIP else path.open("rb") as file:
        while block := file.read(2**20):
            content += block
            if max(len(content), path.stat().st_size) > max_bytes:
                raise UsageError(f"{name} is larger than the limit of {max_bytes >> 20} MiB.")
    return bytes(content)


def load(
    path: Path,
    kind: type[T],
    max_bytes: int = 2**30,
    name: str = "",
    damage: Callable[[Content], str] = lambda _: "",
    complete: Sequence[Callable[[Content], Content]] = (),
) -> T:
    """Read a file, or refuse it by name: its path, unless that of a temporary copy would say nothing.

    `damage` may object to the content as it was written, before any migration. `complete` are further steps of
    migration, for an older file whose neighbours hold a part of it.
    """
    name = name or str(path)
    try:
        content = json.loads(_read(path, max_bytes, name))
        version = content.get("format") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise UsageError(f"{name} is damaged: it has no format number.")
        if version > newest(kind):
            raise UsageError(f"{name} has format {version}, newer than this suite's {newest(kind)}. Upgrade the suite.")
        if objection := damage(content):
            raise UsageError(f"{name} is damaged: {objection}.")
        steps = MIGRATIONS.get(kind.__name__, [])[version - 1 :]
        for migrate in [*steps, *complete] if steps else ():
            try:
                content = migrate(content)
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise UsageError(f"{name} is damaged: it does not fit format {version} ({error!r}).") from None
        return adapter(cast(type, kind)).validate_python([scrubbed(content)])[0]  # an old file may hold secrets
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{name} is damaged: {'.'.join(map(str, first['loc'][1:]))}: {first['msg']}.") from None
    except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{name} is damaged: it is not JSON ({error}).") from None
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from None
