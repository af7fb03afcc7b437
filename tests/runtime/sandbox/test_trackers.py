"""A script's own use of MLflow and other trackers."""

import shutil
import sqlite3

import pytest

from tests.sandboxes import contents
from tests.store.servers import free_port, mlflow_server

RELEASE = """
import mlflow
from mlflow import MlflowClient

def release(text):
    mlflow.set_experiment("team")
    with mlflow.start_run() as run:
        mlflow.log_metric("loss", 0.5)
        mlflow.log_text(text, "model/weights")
    version = MlflowClient().create_model_version("net", f"{run.info.artifact_uri}/model", run.info.run_id).version
    MlflowClient().set_registered_model_alias("net", "champion", version)
    MlflowClient().set_model_version_tag("net", version, "text", text)
    return run.info.run_id, int(version)

def champion():
    return Path(mlflow.artifacts.download_artifacts("models:/net@champion"), "weights").read_text()
"""
FIRST = "MlflowClient().create_registered_model('net'); release('older'); release('old')"
AGAIN = """
client = MlflowClient()
assert champion() == "old"
old_run = client.get_model_version_by_alias("net", "champion").run_id
run, version = release("new")
assert (version, champion(), client.get_run(run).data.metrics) == (3, "new", {"loss": 0.5})
assert len(client.search_runs([mlflow.get_experiment_by_name("team").experiment_id])) == 3
assert sorted(int(each.version) for each in client.search_model_versions("name = 'net'")) == [1, 2, 3]
with mlflow.start_run():
    model = lambda model_input: [7]
    mlflow.pyfunc.log_model(name="model", python_model=model, pip_requirements=[], registered_model_name="another")
assert mlflow.pyfunc.load_model("models:/another/1").predict([0]) == [7]
client.set_registered_model_alias("net", "champion", "1")
assert (champion(), client.get_model_version("net", "1").tags) == ("older", {"text": "older"})
with mlflow.start_run(old_run):
    mlflow.set_tag("touched", "yes")
    mlflow.log_text("overwritten", "model/weights")
client.delete_run(old_run)
client.delete_registered_model("net")
mlflow.set_experiment("fresh")
mlflow.start_run()
mlflow.log_params({"rate": 1}, synchronous=False).wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", pytest.param("files", marks=pytest.mark.long)])
def test_a_local_store_is_read_and_left_as_it_was(bare_site, kind, empty_store):
    site, database = bare_site, bare_site.outside / "team.db"
    shutil.copy(empty_store, database)
    site.environment["MLFLOW_ALLOW_FILE_STORE"] = "true"
    site.environment["MLFLOW_TRACKING_URI"] = (
        f"sqlite:///{database}" if kind == "sqlite" else str(site.outside / "runs")
    )
    site.for_real(RELEASE + FIRST)
    before = contents(site.outside), contents(site.home)
    site.job()
    site.launch(RELEASE + AGAIN)
    assert (contents(site.outside), contents(site.home)) == before


@pytest.mark.long
def test_a_server_is_read_and_left_as_it_was(bare_site, empty_store):
    site, port, database = bare_site, free_port(), bare_site.outside / "team.db"
    shutil.copy(empty_store, database)
    script = f"{RELEASE}mlflow.set_tracking_uri('http://127.0.0.1:{port}')\n"

    def held():
        return list(sqlite3.connect(database).iterdump()), contents(site.outside / "mlartifacts")

    with mlflow_server(f"sqlite:///{database}", port, site.outside):
        site.for_real(script + FIRST)
        before, writes = held(), site.job()
        site.launch(script + AGAIN)
        assert (held(), writes.withheld) == (before, {"MLflow"})
        site.job(discard=False)
        for mode in "verified", "timed":
            site.launch(f"{script}release('{mode}')", mode)
        assert site.for_real(f"{script}print(champion())").endswith("verified\n")


def test_other_trackers_are_offline_whatever_the_script_says(bare_site):
    site = bare_site
    site.project.write("wandb.py", "import os\ndef init(mode=None, **_): print(mode, os.environ['WANDB_MODE'])")
    site.project.write("huggingface_hub/__init__.py", "from .hf_api import HfApi, upload_folder")
    hub = "class HfApi:\n def upload_folder(self, **_): print('uploaded')\nupload_folder = HfApi().upload_folder"
    site.project.write("huggingface_hub/hf_api.py", hub)
    site.environment["WANDB_MODE"] = "online"
    code = """
        sys.path.insert(0, os.getcwd())
        import huggingface_hub, wandb
        wandb.init(mode="online")
        huggingface_hub.upload_folder(repo_id="team/net")
        huggingface_hub.HfApi().upload_folder(repo_id="team/net")
    """
    site.job(discard=False)
    assert site.launch(code) == "online online\nuploaded\nuploaded\n"
    assert site.launch(code, "timed") == "offline offline\n"
