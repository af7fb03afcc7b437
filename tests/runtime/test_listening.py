"""Nothing that a launch starts listens beyond loopback or, across nodes, beyond the address that was named."""

import contextlib
import functools
import http.server
import json
import os
import sys
import threading
import time

import psutil
import pytest

from tests.runtime import cluster
from tests.support import explained

SCRIPT = """
import os, socket, time, urllib.request
import paddle, paddle.distributed as dist

dist.init_parallel_env()
dashboards = [socket.create_server(("", 0))]
if socket.has_dualstack_ipv6():
    dashboards.append(socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True))
width = int(urllib.request.urlopen(os.environ["DATA"]).read())
paddle.seed(0)
model = paddle.DataParallel(paddle.nn.Linear(width, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
data = paddle.io.TensorDataset([paddle.rand([32, width])])
for (x,) in paddle.io.DataLoader(data, batch_sampler=paddle.io.DistributedBatchSampler(data, 2)):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    time.sleep(0.2)  # for the test to look
"""


def watch(project, listeners, *overrides, **environment):
    """Every address and port on which a run was seen to listen."""
    project.write("train.py", SCRIPT)
    settings = "model=script", "model.file=train.py", "steps=2", "device=cpu", "timing.enabled=false"
    process, seen = project.start("run", *settings, *overrides, **environment), set()
    while process.poll() is None:
        seen |= set(listeners(process))
        time.sleep(0.1)
    done = project.finish(process)
    assert done.status == 0, (done, explained(done.case))
    return seen


def of_descendants(process):
    with contextlib.suppress(psutil.Error):
        controller = psutil.Process(process.pid)
        for each in controller, *controller.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                yield from (found.laddr for found in each.net_connections() if found.status == psutil.CONN_LISTEN)


@pytest.fixture
def data_server(tmp_path):
    (tmp_path / "width").write_text("3")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/width"
        server.shutdown()


@pytest.mark.parametrize("way", ["forked", pytest.param("launched", marks=pytest.mark.slow)])
def test_on_one_node_everything_listens_on_loopback(project, data_server, way):
    seen = watch(project, of_descendants, f"launcher={'auto' if way == 'forked' else 'launch'}", DATA=data_server)
    assert {address for address, _ in seen} == {"127.0.0.1"}
    assert len(seen) >= 7  # the controller, the reference, the store, and the script on two ranks and in two copies


@pytest.mark.slow
def test_so_it_does_under_the_oldest_paddle(project, data_server):
    python = os.environ.get("SUITE_TEST_OLD_PYTHON") or pytest.skip("SUITE_TEST_OLD_PYTHON is not set")
    seen = watch(project, of_descendants, f"python={python}", DATA=data_server)
    assert {address for address, _ in seen} == {"127.0.0.1"}


@pytest.mark.long
@pytest.mark.parametrize("nodes", [1, 2])
def test_on_a_network_only_several_nodes_use_the_named_address_and_the_data_is_reached(project, tmp_path, nodes):
    (tmp_path / "width").write_text("3")
    with cluster.two_machines() as (head, node):
        project.prefix = head.enter
        node.start(sys.executable, "-m", "http.server", "--bind", node.address, "--directory", tmp_path, "80")
        prefixes = json.dumps([" ".join(node.enter)][: nodes - 1])

        def listeners(_):
            for machine in head, node:
                lines = machine.run(cluster.program("ss"), "-Hltn").stdout.splitlines()
                yield from (tuple(line.split()[3].rsplit(":", 1)) for line in lines)

        network = f"launcher.nodes={prefixes}", f"launcher.host={head.address}"
        seen = watch(project, listeners, *network, DATA=f"http://{node.address}/width") - {(node.address, "80")}
    addresses = {address for address, _ in seen}
    assert addresses - {"127.0.0.1"} == ({head.address, node.address} if nodes == 2 else set())
    assert len(seen) >= 7
