"""Which baseline serves: a file, else the other version, else a promoted run."""

from tests.store.support import TINY, in_process, promote
from tests.support import finding


def test_the_three_sources_serve_in_order(stocked, runs):
    promote(stocked, runs.good)
    in_process(stocked, "baseline", "export", "baselines")
    rows = ["against=HEAD baseline.dir=baselines", "against=HEAD", "against=null", "optimizer.lr=0.003"]
    stocked.write("suite_conf/matrix/sources.yaml", f"cases: {rows}")
    stocked.commit("start")

    done = stocked.suite("gate", "matrix=sources", *TINY)

    *matched, unmatched = done.cases
    assert [case["baseline"]["source"] for case in matched] == ["file", "version", "run"], done
    assert all(finding(case, "drift")["message"].startswith("identical") for case in matched)
    assert (done.status, unmatched["status"], unmatched["baseline"]) == (3, "error", None)
    assert "the nearest is the promoted simple_net-data_parallel-2-cpu-" in unmatched["reason"]
    assert "optimizer.lr is 0.003, was 0.001" in unmatched["reason"]


def test_a_damaged_file_stops_the_gate_before_any_training(project):
    project.write("baselines/another-case.json", '{"format": 1}')
    done = project.suite("run", *TINY, "baseline.dir=baselines")
    assert done.status == 2, done
    assert "baselines/another-case.json is damaged" in done.stderr
    assert not done.out.exists()
