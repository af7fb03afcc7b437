"""A script that needs only Paddle, and shows with an operator's real inputs how two builds differ."""

from __future__ import annotations

import base64
import subprocess
import sys

from suite.devices.kinds import VIRTUAL
from suite.errors import CannotJudgeError
from suite.gate.version import Version
from suite.runtime.launch.scratch import scratch
from suite.trace.activations import Excerpt

DIFFERS = "They differ."
SCRIPT = '''"""{operator} gives other numbers under one build of Paddle ({new}) than under another ({old}).

The inputs are those of a real training step. This exits 1 unless the Paddle that runs it agrees with the latter.
"""

import base64
import io
import sys

import numpy as np
import paddle

PLACE = paddle.set_device({device!r})
LIMIT = {limit:.1e}


def compute(arrays):
{body}
    return {{name: value.astype("float64").numpy() for name, value in results.items() if value is not None}}


def main():
    expected, differs = np.load(io.BytesIO(base64.b85decode(EXPECTED))), False
    for name, value in compute(np.load(io.BytesIO(base64.b85decode(INPUTS)))).items():
        error = np.linalg.norm(value - expected[name]) / (np.linalg.norm(expected[name]) or 1)
        print(f"{{name}}: relative error {{error:.1e}} under Paddle {{paddle.__version__}}")
        differs |= not error <= LIMIT
    sys.exit({differs!r} if differs else 0)


INPUTS = {inputs!r}
EXPECTED = {expected!r}

if __name__ == "__main__":
    main()
'''
RECORD = """
import base64, io, numpy, runpy
script = runpy.run_path("draft.py")
numpy.savez_compressed("expected", **script["compute"](numpy.load(io.BytesIO(base64.b85decode(script["INPUTS"])))))
"""


def written(excerpt: Excerpt | None, operator: str, limit: float, ours: Version, other: Version) -> str:
    """It is tried under both builds, and is an error unless it does show the difference."""
    if excerpt is None:
        raise CannotJudgeError(f"The inputs of {operator} are too large for a script, or it was not called again.")
    fields = {"operator": operator, "new": ours.build.paddle, "old": other.build.paddle, "limit": limit}
    fields |= {"device": "cpu" if ours.case.device == VIRTUAL else ours.case.device, "differs": DIFFERS}
    fields |= {"body": "\n".join(f"    {line}" for line in _body(excerpt)), "inputs": base64.b85encode(excerpt.arrays)}
    with scratch() as folder:

        def errors(version: Version, script: str, *arguments: str) -> str:
            (folder / "draft.py").write_text(script, encoding="utf-8")
            command, timeout = [version.case.python or sys.executable, *arguments], version.case.timeout
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=timeout)
            return done.stderr if done.returncode else ""

        if not (said := errors(other, SCRIPT.format(expected=b"", **fields), "-c", RECORD)):
            script = SCRIPT.format(expected=base64.b85encode((folder / "expected.npz").read_bytes()), **fields)
            if (said := errors(ours, script, "draft.py")).rstrip().endswith(DIFFERS):
                return script
    raise CannotJudgeError(f"By itself, {excerpt.call} does not show the difference. {said[-2000:]}")


def _body(excerpt: Excerpt) -> list[str]:
    inputs = excerpt.inputs.items()
    lines = [f'{name} = paddle.to_tensor(arrays["{name}"]).astype({kind})' for name, (kind, _) in inputs]
    trained = [name for name, (_, takes_gradient) in inputs if takes_gradient]
    lines += [f"{name}.stop_gradient = False" for name in trained]
    lines += [f"with paddle.amp.auto_cast({excerpt.amp}):"] if excerpt.amp else []
    lines.append(f"{'    ' * bool(excerpt.amp)}output = {excerpt.call}")
    lines.append("output = output[0] if isinstance(output, (list, tuple)) else output")
    lines += ['output.backward(paddle.to_tensor(arrays["upstream"]).astype(output.dtype))'] if trained else []
    gradients = "".join(f', "the gradient of {name}": {name}.grad' for name in trained)
    return [*lines, f'results = {{"the output": output{gradients}}}']
