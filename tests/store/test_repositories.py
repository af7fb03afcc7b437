"""Repositories that share a store, and have a case with the same settings."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest

from suite.schema.record import Launched, Timed
from suite.store import promotions, registry
from suite.store.client import Store
from suite.tools.history import past_runs
from suite.vcs import repository
from tests import records
from tests.store.support import check, holds, in_process, promote, uploaded
from tests.support import Project

URL = "https://lin:hunter2-sesame@git.example.invalid/team/{}.git"


class Team:
    def __init__(self, project, folder):
        self.uri, self.folder = f"sqlite:///{project.path}/mlruns/mlflow.db", folder

    def project(self, name):
        project = Project(self.folder / name)
        project.environment["MLFLOW_TRACKING_URI"] = self.uri
        return project

    def repository(self, name, source=None, *options, url=None):
        project = self.project(name)
        if source:
            project.git("clone", "--quiet", *options, f"file://{source.path}", ".")
        else:
            project.write("train.py", f"# {name} {url}")
            project.commit("start")
        if url:
            project.git("config", "remote.origin.url", url)
        return project

    def store(self, project):
        return Store(self.uri, project.path)

    def promoted(self, project, record=None):
        number = len(list(self.folder.glob("sweeps/*")))
        run_id = uploaded(self.store(project), self.folder / f"sweeps/{number}", 0, record=record).run_id
        assert promote(project, run_id).status == 0
        return run_id

    def served(self, project, record=None):
        store, record = self.store(project), record or records.healthy()
        baseline = promotions.choose(store, record.settings, record.hardware, store.repository())
        return baseline and baseline.origin.run_id

    def as_first_released(self, project):
        """One model for all, whose versions say no more of their repository than the commit."""
        client, run_id = self.store(project).client, self.promoted(project)
        (version,) = client.search_model_versions(f"run_id = '{run_id}'")
        client.delete_model_version(version.name, version.version)
        for tag in {"suite.remote", "suite.folder", "suite.shared_store"} & {*client.get_run(run_id).data.tags}:
            client.delete_tag(run_id, tag)
        tags = {key: value for key, value in version.tags.items() if key in ("by", "commit", "hardware")}
        model = registry.PREFIX + registry.case_of(self.store(project), version.name)
        client.create_model_version(model, version.source, run_id, tags, description="__init__")
        return run_id


@pytest.fixture
def team(project, tmp_path):
    return Team(project, tmp_path)


@pytest.mark.parametrize("remotes", [True, False])
def test_each_command_sees_only_its_own_repository(team, project, remotes):
    ours, theirs = (team.repository(name, url=remotes and URL.format(name)) for name in ("ours", "theirs"))
    their_run = team.promoted(theirs, records.healthy(timed=Timed([Launched(0.5)])))
    store, record = team.store(ours), records.healthy()
    assert team.served(ours) is None
    assert list(promotions.known_settings(store, store.repository())) == past_runs.runs(store) == []
    assert in_process(ours, "baseline", "export", "files").status == 3
    assert "another repository" in in_process(ours, "baseline", "revoke", their_run).stderr

    our_run = team.promoted(ours)
    assert (team.served(ours), team.served(theirs)) == (our_run, their_run)
    assert check(ours, their_run).case["baseline"]["run_id"] == their_run
    for each, run_id, other, times in (ours, our_run, their_run, []), (theirs, their_run, our_run, [0.5]):
        listed = in_process(each, "baseline", "list").stdout
        assert (f"current  {run_id}" in listed, other in listed) == (True, False)
        in_process(each, "baseline", "export", "files")
        assert len(holds(each.path / "files", run_id)) == 1
        case = replace(record.case, tree=replace(record.case.tree, workdir=str(each.path)))
        assert store.recent_step_times(replace(record, case=case))[0] == times
    assert len({path.name for path in team.folder.glob("*/files/*")}) == 1
    assert [list(model.aliases) for model in store.client.search_registered_models()] == [["serving"]] * 2
    assert holds(project.path, "hunter2") == holds(team.folder / "sweeps", "hunter2") == []


def test_a_repository_stays_itself(team):
    first = team.repository("first", url=URL.format("model"))
    run_id = team.promoted(first)
    first.commit("later")
    first.git("worktree", "add", "--quiet", team.folder / "worktree")
    same = [
        team.project("worktree"),
        team.repository("clone", first),
        team.repository("shallow", first, "--depth=1"),
        team.repository("ci", first, "--depth=1", url="git@git.example.invalid:Team/model"),
        team.repository("fork", first, url=URL.format("fork")),
    ]
    assert [team.served(each) for each in same] == [run_id] * 5
    first.path.rename(team.folder / "moved")
    assert team.served(team.project("moved")) == run_id


def test_two_from_one_template_part_ways(team):
    template = team.repository("template")
    one, two = (team.repository(name, template, url=URL.format(name)) for name in ("one", "two"))
    for each in one, two:
        each.git("remote", "add", "template", URL.format("template"))
    one.write("train.py", "# not committed")
    team.promoted(one)
    one.commit("its own model")
    run_id = team.promoted(one)
    assert (team.served(one), team.served(two)) == (run_id, None)


@pytest.mark.parametrize("remotes", [True, False])
def test_another_repository_at_the_same_path_is_another(team, remotes):
    first = team.repository("workspace", url=remotes and URL.format("first"))
    team.promoted(first)
    shutil.rmtree(first.path)
    assert team.served(team.repository("workspace", url=URL.format("second"))) is None


def test_a_folder_outside_git_is_known_by_its_path(team):
    one, two = team.project("one"), team.project("two")
    run_id = team.promoted(one)
    assert (team.served(one), team.served(two)) == (run_id, None)
    one.commit("now in git")
    assert team.served(one) == run_id


def test_promotions_of_earlier_releases_serve_their_own(team):
    projects = [team.repository("one", url=URL.format("one")), team.repository("two"), team.project("plain")]
    runs = [team.as_first_released(each) for each in projects]
    projects[0].commit("later")
    assert [team.served(each) for each in [*projects, team.repository("new")]] == [*runs, None]
    assert team.served(team.repository("ci", projects[0], "--depth=1", url=URL.format("one"))) == runs[0]
    fork = team.store(team.repository("fork", projects[0], "--depth=1", url=URL.format("fork")))
    assert "git fetch --unshallow" in promotions.why_none(fork, records.healthy().settings, fork.repository())
    assert "as intended" not in in_process(projects[1], "baseline", "list").stdout


def test_every_spelling_of_an_address_is_one_remote(project):
    def remote(url):
        project.git("config", "remote.origin.url", url)
        return repository.remote(project.path)

    project.commit("start")
    hosts = "https://u:p@s/s@host:8443/", "http://HOST/", "ssh://git@host:22/", "git@host:", "host:/", "git://host/"
    assert len({remote(f"{host}team/x{end}") for host in hosts for end in ("", ".git", ".git/", "?token=1")}) == 1
    assert len({remote(url) for url in ("host:team/x", "host:team/y", "host:other/x", "other:team/x")}) == 4


def test_a_promotion_that_was_named_after_a_token_serves_under_any_other(team):
    def with_token(token):
        return records.healthy(settings=records.healthy().settings | {"model.args": f"--token {token}"})

    ours, today = team.repository("ours"), with_token("***")
    with mock.patch("suite.schema.storage.scrubbed", lambda content: content):  # as before format 4
        first, second = (team.promoted(ours, with_token(token)) for token in ("old-t0ken", "new-t0ken"))
    assert holds(team.folder, "old-t0ken")
    assert (team.served(ours, today), team.served(ours)) == (second, None)
    assert in_process(ours, "baseline", "export", "baselines").status == 0
    assert (len(holds(ours.path / "baselines", "--token ***")), holds(ours.path / "baselines", "t0ken")) == (1, [])
    third = team.promoted(ours, today)
    for revoked, serving in (third, second), (second, first):
        assert team.served(ours, today) == revoked
        assert in_process(ours, "baseline", "revoke", revoked).status == 0
        assert team.served(ours, today) == serving
