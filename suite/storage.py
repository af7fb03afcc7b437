"""Records, baselines and results as JSON files with a format number."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError

from suite.errors import UsageError

Content = dict[str, Any]
T = TypeVar("T")


def _fewer_kinds(content: Content) -> Content:
    trace = content.get("trace", {})
    return content | {"trace": trace | {"all_kinds": False}} if isinstance(trace, dict) else content


MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {"Baseline": [_fewer_kinds], "Record": [_fewer_kinds]}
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
    """A dataclass as dicts and lists."""
    kind: type = type(value)
    return adapter(kind).dump_python([value], mode="json")[0]


def require_folder(out: Path) -> None:
    """That it is one which can be written to, or can become one."""
    nearest = next(path for path in [out.absolute(), *out.absolute().parents] if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"out={out} is not a folder that can be written to.")


def write_text(path: Path, text: str) -> None:
    """Replace a file in one move, so that a full disk or a kill never leaves half of one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, value: Any) -> None:
    write_text(path, json.dumps(plain(value) | {"format": newest(type(value))}))


def load(
    path: Path, kind: type[T], max_bytes: int = 2**30, name: str = "", damage: Callable[[Content], str] = lambda _: ""
) -> T:
    """Read a file, or refuse it by name: its path, unless that of a temporary copy would say nothing.

    `damage` may object to the content as it was written, before any migration.
    """
    name = name or str(path)
    try:
        if path.stat().st_size > max_bytes:
            raise UsageError(f"{name} is larger than the limit of {max_bytes >> 20} MiB.")
        content = json.loads(path.read_bytes())
        version = content.get("format") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise UsageError(f"{name} is damaged: it has no format number.")
        if version > newest(kind):
            raise UsageError(f"{name} has format {version}, newer than this suite's {newest(kind)}. Upgrade the suite.")
        if objection := damage(content):
            raise UsageError(f"{name} is damaged: {objection}.")
        for migrate in MIGRATIONS.get(kind.__name__, [])[version - 1 :]:
            content = migrate(content)
        return adapter(cast(type, kind)).validate_python([content])[0]
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{name} is damaged: {'.'.join(map(str, first['loc'][1:]))}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is damaged: it is not JSON ({error}).") from None
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from None
