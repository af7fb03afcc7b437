"""Secrets are found by their names, and nothing that a run leaves behind holds one."""

import json
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite import redaction
from suite.redaction import concealed
from suite.schema import storage
from suite.schema.case import fingerprint
from suite.store import baseline_files
from tests.records import baseline_of, healthy
from tests.store.support import check, holds, in_process, promote
from tests.support import explained, finding


@pytest.fixture(autouse=True)
def knowing_none(monkeypatch):
    monkeypatch.setattr(redaction, "found", set())


@pytest.mark.parametrize(
    "form",
    [
        "--lr 0.1 --token X --epochs 2",
        "--token=X",
        "--hf-token  X",
        "--use_auth_token X",
        "--apiKey X",
        "--wandb_key X",
        "--db-pass X",
        "--pwd X",
        "--client_secret \\\n  X",
        "-c a.yml -o Global.api_key=X Global.epochs=2",
        "--opts token=X,lr=0.1",
        "PGPASSWORD=X AWS_SECRET_ACCESS_KEY=X python train.py",
        "export GITHUB_TOKEN_RO=X; cd a && TOKEN=X&&python train.py",
        """bash -c "python train.py --token X" --name "b" """,
        """--config '{"lr": 1, "password": X}'""",
        "-H 'Authorization: Bearer X' --lr 1",
        "--data s3://lin:X@host/a --more https://host:80/a?access_token=X&page=2",
        "https://x-access-token:X@host/a.git",
        "sshpass -p X ssh node1",
        "model.args=[--token,X,--lr,1]",
        "+model.environment={HF_TOKEN:X,MODE:fast}",
    ],
)
def test_the_value_is_masked_and_the_rest_is_kept(form):
    secret, shown = (form.replace("X", each) for each in ("swordfish", "***"))
    assert concealed(secret) == concealed(shown) == shown
    assert redaction.found == {"swordfish"}


@pytest.mark.parametrize(
    "text",
    [
        "--max_tokens 4096 --tokenizer_name bert-base --pad_token_id 50256 --max_new_tokens=123456",
        "--eos_token END --mask-token '[MASK]' --token_dropout 0.1 --max_token_len 512 --token_level char",
        "--label_key text --key name --num_pass 100000 --ir_pass fuse --keyword cat --author lin",
        "--use_auth_token --lr 0.1 --use_token True --password_file a.txt --token-path /a/b --secret_name mine",
        "--token $HF_TOKEN --api_key ${oc.env:KEY} PASSWORD=$(cat a) TOKENIZERS_PARALLELISM=true PWD=/a",
        "--data ssh://git@host/a --at http://host:8080/model@v1",
    ],
)
def test_what_is_no_secret_is_kept(text):
    assert (concealed(text), concealed(shlex.split(text)), redaction.found) == (text, shlex.split(text), set())


@given(st.text(st.sampled_from("ab9 '\"\\,;&=@é"), max_size=12), st.sampled_from([" ", "="]))
def test_any_quoted_password_is_masked_whole(middle, between):
    password = f"p{middle}w"
    assert concealed(f"--password{between}{shlex.quote(password)} --lr 1") == f"--password{between}*** --lr 1"
    assert concealed([f"--password={password}", "--password", password]) == ["--password=***", "--password", "***"]
    assert password in redaction.found


def test_a_key_of_the_config_is_a_name():
    config = {"api_key": 12345, "vocab": {"pad_token": "pad"}, "credentials": {"value": "v4lue-v4lue"}, "token": 3}
    assert concealed(config) == config | {"api_key": "***", "credentials": {"value": "***"}}


def test_a_variables_secret_is_masked_under_any_name_unless_it_is_an_ordinary_word(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abc123")
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    assert concealed("--login hf_abc123 --engine postgres") == "--login *** --engine postgres"


@pytest.mark.parametrize("password", ["1", "cpu", "fp32", "simple_net", "123456", "gradient", "single", "/"])
def test_a_weak_password_damages_no_record(monkeypatch, password):
    record = healthy()
    before = storage.as_json(record)
    monkeypatch.setenv("PASSWORD", password)
    assert storage.as_json(record) == before


def test_a_traceback_keeps_its_code_and_loses_a_secret_that_was_never_seen():
    log = "load(token=args.token)\nValueError: bad token: expected\nNamespace(api_key='k3y-k3y', lr=1)"
    assert redaction.without_named(log) == log.replace("'k3y-k3y'", "***")


def test_an_old_baseline_file_serves_under_a_new_token_until_an_export_replaces_it(tmp_path):
    def settings(token):
        return healthy("model=script", "model.file=train.py", f"model.args=--token {token} --lr 1").case.numerics()

    baseline = replace(baseline_of(healthy()), settings=settings("unknown") | {"steps": healthy().case.steps})
    content = storage.plain(baseline) | {"format": 3}
    content["settings"]["model.args"] = "--token old-t0ken --lr 1"
    judged = {key: value for key, value in content.items() if key != "origin"}
    old = tmp_path / "old.json"
    old.write_text(json.dumps(content | {"digest": fingerprint(json.loads(json.dumps(judged), parse_int=float))}))
    assert baseline_files.match(baseline_files.index(tmp_path), settings("new-t0ken"), "") == old
    new, _ = baseline_files.write(tmp_path, baseline)
    assert (list(tmp_path.iterdir()), holds(tmp_path, "t0ken")) == ([new], [])


def test_a_complaint_repeats_no_secret(project):
    done = in_process(project, "run", "model=script", "--token", "swordfish")
    assert (done.status, "--token ***" in done.stderr, "swordfish" in done.stderr) == (2, True, False)


def test_the_config_is_shown_without_secrets(project):
    project.write("suite_conf/project.yaml", "model.args: --token swordfish")
    done = in_process(project, "run", "model=script", "--cfg", "job")
    assert "args: --token ***" in done.stdout, done


TALKATIVE = """
import os, sys
import numpy as np, paddle

REAL = "laer"[::-1]
secrets = [sys.argv[2], sys.argv[4].partition("=")[2], os.environ["HF_TOKEN"], os.environ["DB_PASSWORD"]]
print(sys.argv, *secrets, dict(os.environ), flush=True)
assert all(each.startswith(f"{REAL}-") for each in secrets), "a launch was given a mask"
if os.environ["MODE"] == "raises":
    raise RuntimeError(f"refused: {secrets}")
paddle.distributed.init_parallel_env()
paddle.seed(0)
model = paddle.DataParallel(paddle.nn.Linear(4, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
data = paddle.io.TensorDataset([paddle.to_tensor(np.linspace(0, 1, 64, dtype="float32").reshape(16, 4))])
for (rows,) in paddle.io.DataLoader(data, batch_sampler=paddle.io.DistributedBatchSampler(data, 2)):
    model(rows).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


def run_with_secrets(project, *more, token="one"):
    return project.suite(
        *("run", "-m", "model=script", "model.file=train.py", "steps=2", "device=cpu", "timing.enabled=false"),
        f"model.args=--token real-{token} -o Global.api_key=real-key",
        "model.reference_args=--token real-alone -o Global.api_key=real-key",
        "+model.environment.DB_PASSWORD=real-password",
        *more,
        HF_TOKEN="real-inherited",
        MODE="trains",
    )


def assert_no_secret_is_left(project, *commands):
    assert holds(project.path.parent, "real-") == []
    assert not any("real-" in each.stdout + each.stderr for each in commands)
    assert not any("real-" in os.fspath(each) for each in project.path.parent.rglob("*"))


def test_a_run_leaves_no_secret_and_its_baseline_serves_under_another(project):
    project.write("train.py", TALKATIVE)
    saving = "hydra.output_subdir=saved", "hydra.sweep.subdir=${hydra.job.override_dirname}"
    first = run_with_secrets(project, "+model.environment.MODE=trains,raises", *saving)
    good, bad = first.cases
    assert (good["status"], bad["status"]) == ("pass", "fail"), (first, explained(good))
    assert "refused: ['***', '***', '***', '***']" in finding(bad, "completion")["message"]
    assert "--token *** -o Global.api_key=***" in bad["command"]
    others = [promote(project, good["run_id"]), in_process(project, "baseline", "export", "baselines")]
    others += [check(project, bad["run_id"]), in_process(project, "history", "out=outputs/history")]
    second = run_with_secrets(project, "baseline.dir=baselines", "baseline.missing=error", token="two")
    assert (second.status, second.case["baseline"]["source"]) == (0, "file"), second
    assert_no_secret_is_left(project, first, second, *others)


@pytest.mark.long
@pytest.mark.parametrize(
    "more",
    [("against=HEAD", "hydra/launcher=submitit_local"), ("launcher.nodes=['env NODE_TOKEN=real-node']",)],
    ids=["another version in another process", "another node"],
)
def test_every_launch_is_given_the_real_value(project, more):
    project.write("train.py", TALKATIVE)
    project.commit("first")
    done = run_with_secrets(project, *more)
    assert done.status == 0, done
    assert_no_secret_is_left(project, done)


@pytest.mark.slow
def test_a_commands_secrets_are_masked_and_so_are_those_that_its_wrapper_adds(project):
    project.write("train.py", TALKATIVE)
    wrapper = 'set -x; R=real; DB_PASSWORD=$R-password python train.py "$@" -o Global.api_key=$R-key'
    project.write("train.sh", wrapper)
    project.commit("first")
    line = "model.command=HF_TOKEN=real-inline bash train.sh --token 'real-typed too'"
    typed = "run", "model=script", line, "steps=2", "device=cpu", "timing.enabled=false", "baseline.missing=record"
    done = project.suite(*typed, MODE="trains", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert done.status == 0, done
    assert "HF_TOKEN=*** bash train.sh --token ***" in done.case["command"]
    assert_no_secret_is_left(project, done, in_process(project, "baseline", "export", "baselines"))
