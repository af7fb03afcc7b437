"""`python ranks.py FOLDER NAME:RANKS...` runs functions of scenarios.py, or MODULE.NAME, on the virtual device.

Paddle is imported once. Each rank leaves what it returned, or its error, in FOLDER/NAME.RANK.json.
"""

import faulthandler
import json
import os
import pkgutil
import socket
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

from suite.devices import kinds
from suite.devices.virtual import plugin

os.environ |= plugin.environment() | {"GLOG_minloglevel": "2", "OMP_NUM_THREADS": "1"}

import scenarios  # noqa: F401 - once for all ranks

from suite.devices import local

PATIENCE = 120


def reserved():
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def be_rank(folder, name, rank, endpoints):
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    os.environ |= kinds.variables("virtual") | kinds.selection("virtual", rank)
    os.environ |= {"PADDLE_TRAINER_ID": str(rank), "PADDLE_TRAINERS_NUM": str(len(endpoints))}
    os.environ |= {"PADDLE_MASTER": endpoints[0], "PADDLE_CURRENT_ENDPOINT": endpoints[rank]}
    os.environ["PADDLE_TRAINER_ENDPOINTS"] = ",".join(endpoints)
    time.sleep(0.2 * bool(rank))  # Paddle waits 3 s if rank 0's store is not yet listening
    try:
        local.select(SimpleNamespace(device="virtual"), exact=True)
        result = pkgutil.resolve_name(name if "." in name else f"scenarios.{name}")()
    except Exception:
        result = traceback.format_exc()
    (folder / f"{name}.{rank}.json").write_text(json.dumps(result))
    while len(list(folder.glob(f"{name}.*.json"))) < len(endpoints):  # rank 0 hosts the store
        time.sleep(0.02)


for name, size in (argument.split(":") for argument in sys.argv[2:]):
    holders = [reserved() for _ in range(int(size))]
    endpoints = [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]
    for rank in range(int(size)):
        if not os.fork():
            be_rank(Path(sys.argv[1]), name, rank, endpoints)
            os._exit(0)
    for holder in holders:
        os.wait()
        holder.close()
