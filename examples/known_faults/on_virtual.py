"""Starts one of these scripts on the virtual device, for a machine with no GPU: `on_virtual.py RANKS SCRIPT`."""

import os
import runpy
import socket
import sys

from suite.devices import kinds
from suite.devices.virtual import plugin

ranks, script = sys.argv[1:]
if "PADDLE_TRAINER_ID" in os.environ:
    from suite.devices.virtual import like_gpu

    like_gpu.supply()
    runpy.run_path(script, run_name="__main__")
else:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    options = "--host", "127.0.0.1", "--master", master, "--devices", ",".join(map(str, range(int(ranks))))
    command = sys.executable, "-m", "paddle.distributed.launch", *options, __file__, ranks, script
    os.execve(sys.executable, command, os.environ | plugin.environment() | kinds.variables(kinds.VIRTUAL))
