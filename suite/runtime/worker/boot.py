"""Run by path, under any interpreter that has Paddle and NumPy: it makes `suite` importable, and nothing else."""

import importlib.util
import sys
from pathlib import Path


def mount(name: str, folder: Path) -> None:
    """Import a folder as a package without putting its parent, and all that is installed there, on the path."""
    spec = importlib.util.spec_from_file_location(
        name, folder / "__init__.py", submodule_search_locations=[str(folder)]
    )
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"Ranks need Python 3.10 or newer, and this is {sys.version.split()[0]}.")
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    mount("suite", Path(__file__).resolve().parents[2])
    importlib.import_module(f"suite.runtime.worker.{sys.argv[1]}").main()
