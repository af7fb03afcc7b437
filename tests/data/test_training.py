"""One real sweep over the three kinds of data."""

import json
import shutil
from importlib.resources import files

import pytest

from tests.support import FASHION_MNIST, finding

ROWS = {
    "conv_bn": "strategy=sync_batch_norm data=images data.root=照片",
    "tiny_gpt": "data=text data.root=book.txt",
    "mnist_cnn": f"data=mnist data.root={FASHION_MNIST}",
}


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    for name in "flower", "china":
        (project.path / "照片" / name).mkdir(parents=True)
        shutil.copy(files("sklearn") / f"datasets/images/{name}.jpg", project.path / "照片" / name / "1.JPG")
    project.write("book.txt", "\ufeffCall me Ishmael.\r\n\r\nSome years ago, never mind how long precisely\r\n白鲸\r\n")
    rows = [f"model={model} {row}" for model, row in ROWS.items() if model != "mnist_cnn" or FASHION_MNIST.is_dir()]
    project.write("suite_conf/matrix/real.yaml", json.dumps({"cases": rows}, ensure_ascii=False))
    done = project.suite("run", "matrix=real", "world_size=2", "timeout=60")
    assert done.status in (0, 1), done
    return {case["model"]: case for case in done.cases}


@pytest.mark.slow
@pytest.mark.parametrize("model", ROWS)
def test_real_data_passes_every_check(cases, model):
    if model == "mnist_cnn" and not FASHION_MNIST.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    assert cases[model]["status"] == "pass", cases[model]["findings"][:3]
    for check in "completion", "finite", "data", "replicas", "loss", "gradients", "update":
        assert finding(cases[model], check)["status"] == "pass"
