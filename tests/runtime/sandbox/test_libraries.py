"""What Paddle and other libraries write from compiled code."""

import os
import sys

import pytest

from tests.sandboxes import contents

SAVING = """
out = str(OUTSIDE / "out/step_100")
net, x = paddle.nn.Linear(2, 2), paddle.ones([1, 2])
paddle.save(net.state_dict(), f"{out}/model")
paddle.save(net.weight, f"{out}/new/binary", use_binary_format=True)
assert (paddle.load(f"{out}/model")["weight"] == net.weight).all()
assert (paddle.load(f"{out}/new/binary") == net.weight).all()
paddle.jit.save(net, f"{out}/exported", [paddle.static.InputSpec([1, 2])])
assert paddle.allclose(paddle.jit.load(f"{out}/exported")(x), net(x))
if not paddle.__version__.startswith("2."):
    from safetensors.numpy import load_file, save_file
    save_file({"x": x.numpy()}, OUTSIDE / "a.txt")
    assert list(load_file(OUTSIDE / "a.txt")) == ["x"]
    paddle.distributed.save_state_dict(net.state_dict(), f"{out}/sharded")
    paddle.distributed.load_state_dict(net.state_dict(), f"{out}/sharded")
paddle.enable_static()
fed, executor = paddle.static.data("x", [1, 2]), paddle.static.Executor()
result = paddle.static.nn.fc(fed, 2)
executor.run(paddle.static.default_startup_program())
paddle.static.save(paddle.static.default_main_program(), f"{out}/static")
paddle.static.load(paddle.static.default_main_program(), f"{out}/static")
paddle.static.save_inference_model(f"{out}/inference", [fed], [result], executor)
paddle.static.load_inference_model(f"{out}/inference", executor)
"""


@pytest.mark.parametrize("build", ["current", pytest.param("old", marks=pytest.mark.slow)])
def test_all_that_paddle_saves_can_be_loaded_and_is_thrown_away(bare_site, build):
    if not (python := sys.executable if build == "current" else os.environ.get("SUITE_TEST_OLD_PYTHON")):
        pytest.skip("SUITE_TEST_OLD_PYTHON is not set")
    folder = bare_site.outside / "out/step_100"
    for name in "exported.pdiparams", "inference.pdiparams":
        (folder / name).write_text("old")
    before, writes = contents(bare_site.outside), bare_site.job()
    bare_site.launch(SAVING, first="import paddle", python=python)
    assert contents(bare_site.outside) == before
    names = "model", "new/binary", "exported.pdiparams", "static.pdparams", "inference.pdiparams"
    assert {str(folder / name) for name in names} <= writes.written
