import json
import os
import subprocess
import sys
from pathlib import Path


def run_scenarios(tmp_path_factory, sizes):
    """By scenario, a list by rank of what it returned."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("ranks.py"), folder, *(f"{k}:{n}" for k, n in sizes.items())]
    subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("temporary"))}, check=True)
    return {name: [json.loads((folder / f"{name}.{n}.json").read_text()) for n in range(sizes[name])] for name in sizes}
