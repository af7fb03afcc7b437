"""What the launches of a job see of the repository's files."""

from dataclasses import replace
from pathlib import Path

import pytest

from suite.runtime.sandbox import entering
from suite.schema.case import Component
from tests.records import composed

VANDAL = """
Path("notes.txt").write_text("new")
Path("cache/made.txt").write_text("new")
open("cache/small.txt", "a").write("more")
with open("cache/large.bin", "r+b") as file:
    file.write(b"new")
Path("cache/next.bin").write_text("new")
os.replace("cache/next.bin", "cache/other.bin")
Path("many/7/made.txt").write_text("new")
shutil.rmtree("many/3")
os.rename("saved", "saved.old")
Path("elsewhere/shared.txt").write_text("new")
subprocess.run("echo new > by_child.txt; echo new > train.py", shell=True)
"""
LISTING = """
for folder, _, names in sorted(os.walk(".")):
    for name in sorted(names) if not folder.startswith(("./.git", "./elsewhere")) else ():
        print(folder, name, Path(folder, name).read_bytes()[:8])
print(Path("elsewhere/shared.txt").read_text(), Path("../beside.txt").read_text())
"""


@pytest.mark.parametrize("discard", [False, True])
def test_no_launch_sees_what_another_wrote_but_one_that_resumes(site, discard):
    before = site.for_real(LISTING)
    writes = site.job(discard)
    with site.sandboxes.for_helper(site.case) as helper:
        left = site.launch(VANDAL + LISTING)
        assert site.run(helper, LISTING + VANDAL) == before
    assert site.for_real(LISTING) == (before if discard else left) and left != before
    site.launch(VANDAL, "saving")
    for _ in range(2):
        assert site.launch(LISTING + "Path('resumed.txt').touch()", "resumed") == left
    for mode, other in ("verified", True), ("timed", True), ("verified", False), ("timed", False):
        assert site.launch(LISTING + VANDAL, mode, other) == before
    assert site.for_real(LISTING) == (before if discard else left)
    assert {"notes.txt", "by_child.txt", "train.py", "cache/large.bin", "many/7/made.txt"} <= writes.written
    assert "cache/next.bin" not in writes.written
    assert writes.deleted == {"many/3/sample.txt", "saved/model.bin"} <= writes.written


def test_a_view_is_restored_before_it_is_used_again(site):
    site.job(discard=True)
    site.launch("pass")
    adding = "print(os.listdir('cache'), os.stat('train.py').st_ino); os.makedirs('cache/a/b'); open('cache/a/c', 'w')"
    assert site.launch(adding, "timed") == site.launch(adding, "timed")


def test_large_files_are_read_in_place(site):
    site.job(discard=True)
    inodes = site.launch("print(os.stat('cache/large.bin').st_ino, os.stat('many/1/sample.txt').st_ino)")
    assert inodes.split() == [
        str((site.home / name).stat().st_ino) for name in ("cache/large.bin", "many/1/sample.txt")
    ]


def test_the_ranks_of_a_launch_share_their_view(site):
    site.job(discard=True)
    path = "(Path('many').resolve() if Path.cwd() == HOME else Path('many')) / 'made.txt'"
    with site.sandboxes.for_ranks(site.case, "verified") as sandbox:
        first = site.start(sandbox, f"({path}).write_text('made'); print(flush=True); sys.stdin.read()")
        first.stdout.readline()
        assert site.run(sandbox, "print(Path('many/made.txt').read_text())") == "made\n"
        first.communicate()
    assert not (site.home / "many/made.txt").exists()


@pytest.mark.parametrize("discard", [False, True])
def test_a_cache_that_is_named_by_its_full_path_is_each_launchs_own(site, discard):
    writes = site.job(discard)
    code = "path = HOME / 'cache/made.txt'; print(path.read_text() if path.exists() else path.write_text('new'))"
    assert (site.launch(code), site.launch(code, other=True)) == ("3\n", "3\n")
    assert (writes.written, (site.home / "cache/made.txt").exists()) == ({"cache/made.txt"}, not discard)


def test_a_large_file_that_a_child_overwrites_is_not_shown_to_others(site):
    writes = site.job(discard=False)
    site.launch("subprocess.run('echo new > cache/large.bin', shell=True)")
    assert site.launch("print(os.path.exists('cache/large.bin'))", other=True) == "False\n"
    assert writes.written == {"cache/large.bin"}


def test_what_an_earlier_run_left_is_named_and_kept_from_the_other_version(site):
    code = """
        path = Path("cache/features/all.txt")
        print(path.parent.exists() and path.read_text())
        path.parent.exists() or (path.parent.mkdir(), path.write_text("cached"))
    """
    site.job(discard=False)
    site.launch(code)
    writes = site.job(discard=False)
    assert (site.launch(code), site.launch(code, other=True)) == ("cached\n", "False\n")
    assert writes.carried_over == {"cache/features/all.txt"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("--config '{home}/a.yaml' -n 3", ["--config", "/sandbox/a.yaml", "-n", "3"]),
        (["--data={home}", "{home}/a,{home}/b"], ["--data=/sandbox", "/sandbox/a,/sandbox/b"]),
        (["{alias}/a.yaml"], ["/sandbox/a.yaml"]),
        (["{home}2/a", "/x{home}/a", "{home}/../a", 3], ["{home}2/a", "/x{home}/a", "{home}/../a", 3]),
    ],
)
def test_an_absolute_path_into_the_repository_follows_the_version(tmp_path, given, expected):
    home, alias = tmp_path / "my repo", tmp_path / "alias"
    home.mkdir()
    alias.symlink_to(home)

    def filled(value):
        if isinstance(value, list):
            return list(map(filled, value))
        return value.format(home=home, alias=alias) if isinstance(value, str) else value

    tree = replace(composed().tree, root=str(home), workdir=str(home))
    case = replace(composed(), tree=tree, model=Component("script", "Script", {"args": filled(given)}))
    assert entering.moved(case, Path("/sandbox")).model.options["args"] == filled(expected)
