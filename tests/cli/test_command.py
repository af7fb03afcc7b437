import pytest

from tests.support import finding


def test_help_and_cfg_are_hydras(project):
    assert "selftest" in project.suite("--help").stdout
    groups = project.suite("run", "--help")
    assert groups.status == 0
    assert "mnist_cnn" in groups.stdout
    shown = project.suite("run", "model=tiny_gpt", "--cfg", "job", "against=HEAD~1")
    assert shown.status == 0
    assert "name: AdamW" in shown.stdout


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["rnu"], "Did you mean run?"),
        (["run", "--frob"], "--frob"),
        (["run", "stepz=1"], "Did you mean steps?"),
        (["run", "steps=3,0", "-m"], "steps=0"),
        (["run", "python=/bin/true"], "/bin/true"),
        (["run", "-m", "model=simple_net", "model.width=16,wide"], "model.width"),
        (["run", "model=tiny_gpt", "strategy=tensor_parallel", "world_size=3"], "strategy.mp=3 does not divide"),
        (["run", "device=gpu"], "device=gpu"),
    ],
)
def test_bad_input_exits_2_with_one_line_before_any_training(project, arguments, named):
    done = project.suite(*arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.status, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done
    assert named in done.stderr
    assert not done.out.exists()
    project.assert_nothing_left()


def test_a_missing_system_library_is_named_with_its_remedy(project):
    project.write("site/paddle/__init__.py", "raise ImportError('libgomp.so.1: cannot open shared object file')")
    done = project.suite("run", PYTHONPATH="site")
    assert done.status == 2
    assert "apt-get install libgomp1" in done.stderr


def test_a_sweep_reports_every_case_and_a_failure_outranks_an_error(project):
    project.write("suite_conf/matrix/mine.yaml", "cases: ['fault=none,summed steps=2']")
    done = project.suite("gate", "matrix=mine")
    assert done.status == 1, done
    assert [case["status"] for case in done.cases] == ["error", "fail"]
    first = done.cases[1]["findings"][0]
    assert (first["check"], first["step"], first["limit"]) == ("gradients", 0, 1e-5)
    assert first["tensor"] in done.stdout
    assert "summed, not averaged?" in done.stdout
    assert done.cases[1]["command"] in done.stdout
    assert finding(done.cases[0], "drift")["status"] == "inconclusive"
    assert done.stderr == ""
    assert "\x1b" not in done.stdout


def test_no_supported_case_exits_3(project):
    done = project.suite("run", "-m", "precision=fp16,bf16", "device=cpu")
    assert done.status == 3
    assert [case["status"] for case in done.cases] == ["unsupported"] * 2


@pytest.mark.slow
def test_doctor_finds_the_float16_fault_and_gives_the_remedy(project):
    done = project.suite("doctor", "device=cpu")
    assert done.status == 0, done
    rows = {line.split()[0]: line.split()[1:] for line in reversed(done.stdout.splitlines()) if line.strip()}
    assert rows["all_reduce"] == ["right", "right", "wrong", "right", "right"]
    assert set(rows["reduce_scatter"]) == {"missing"}
    assert "gloo_fp16_sum" in rows["fp16_allreduce"]
    assert "compat.gloo_fp16_sum" in done.stdout
