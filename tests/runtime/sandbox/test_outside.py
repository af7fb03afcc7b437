"""Files outside the repository: a launch sees just what it would without a sandbox, and changes nothing."""

from dataclasses import replace

import pytest

from suite.runtime.sandbox import redirects
from tests.sandboxes import contents, needs_landlock

SHOW = """
for folder, folders, names in sorted(os.walk(OUTSIDE)):
    for path in sorted(Path(folder, name) for name in folders + names):
        held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()[:20]
        print(path, held, oct(path.lstat().st_mode))
"""
HABITS = """
import fileinput, glob, gzip, io, logging, multiprocessing, sqlite3, tarfile, zipfile
import numpy as np
out = OUTSIDE / "out"
for step in 300, 400:
    os.makedirs(f"{out}/step_{step}.tmp/deep")
    Path(f"{out}/step_{step}.tmp/model").write_text("new")
    os.rename(f"{out}/step_{step}.tmp", f"{out}/step_{step}")
    for old in sorted(glob.glob(f"{out}/step_*"))[:-2]:
        shutil.rmtree(old)
(OUTSIDE / "latest").unlink()
(OUTSIDE / "latest").symlink_to(out / "step_400")
(OUTSIDE / "latest/model").write_text("through a link")
os.link(OUTSIDE / "a.txt", OUTSIDE / "hard")
open(OUTSIDE / "hard", "a").write("!")
os.truncate("../../outside/b.txt", 1)
os.fchmod(os.open(OUTSIDE / "b.txt", os.O_RDONLY), 0o600)
np.save(out / "array", np.arange(3))
np.memmap(out / "array.npy", "int8", "r+")[-1] = 1
np.arange(2).tofile(out / "raw")
np.savetxt(out / "text", [1])
print(np.load(out / "array.npy"), np.fromfile(out / "raw", int), np.loadtxt(out / "text"))
with tempfile.NamedTemporaryFile(dir=out) as file, tempfile.TemporaryDirectory(dir=out):
    tempfile.TemporaryFile(dir=out).write(b'new')
    print(os.path.dirname(file.name), len(os.listdir(out)))
with io.FileIO(out / "unbuffered", "w") as file:
    file.write(b"new")
with tarfile.open(out / "all.tar", "w") as archive:
    archive.add(OUTSIDE / "a.txt", "a.txt")
shutil.unpack_archive(out / "all.tar", out / "unpacked")
shutil.copytree(out / "unpacked", OUTSIDE / "copied")
logging.FileHandler(out / "log").stream.write("new")
with sqlite3.connect(out / "results.db") as database:
    database.execute("create table t (x)")
print(sqlite3.connect(f"file:{out}/results.db?mode=ro", uri=True).execute("select * from t").fetchall())
(fork := multiprocessing.get_context("fork").Process(target=(out / "by a fork").touch)).start()
fork.join()
child = "import os; print(sorted(os.listdir())); open('../by a child', 'w'); os.remove(f'{os.sys.argv[1]}/raw')"
print(subprocess.check_output([sys.executable, "-c", child, out], cwd=out / "step_400", env={}))
(out / "generated.py").write_text("VALUE = 1")
sys.path.append(str(out))
print(__import__("generated").VALUE)
tools = "mkdir -p $0/x/y; cp $0/a.txt $0/x/b.txt; cp $0/x/b.txt $0; mv $0/x $0/z; rm -r $0/copied; echo | tee $0/z/1"
print(subprocess.check_output(["sh", "-ec", tools + "; chmod 700 $0/z; ln -sfn z $0/last; touch $0/last/2", OUTSIDE]))
os.chdir(out / "step_300")
Path(os.path.abspath("../../relative")).write_text("new")
Path("~/.history").expanduser().write_text("new")
"""
AT_RANDOM = """
import random
draw = random.Random(SEED)
parts = "a.txt", "b.txt", "out", "step_100", "step_200", "model", "latest", "new"
for number in range(150):
    known = sorted(OUTSIDE.rglob("*")) or [OUTSIDE / "new"]
    folders = [OUTSIDE, *filter(os.path.isdir, known)]
    one, two = (draw.choice([draw.choice(known), draw.choice(folders) / draw.choice(parts)]) for _ in range(2))
    calls = [
        lambda: one.write_text(str(number)), lambda: open(one, "a").write("+"), lambda: open(one, "x").close(),
        one.mkdir, one.mkdir, one.rmdir, one.unlink, one.read_text, lambda: sorted(os.listdir(one)),
        lambda: os.rename(one, two), lambda: os.rename(one, two), lambda: os.symlink(one, two),
        lambda: one.chmod(0o750), lambda: shutil.copy(one, two), lambda: shutil.rmtree(one), one.resolve,
        lambda: os.unlink(one.name, dir_fd=os.open(one.parent, os.O_RDONLY)),
    ]
    try:
        print(number, one, two, draw.choice(calls)())
    except (OSError, RuntimeError) as error:
        print(number, one, two, type(error).__name__)
"""


def test_a_script_sees_its_writes_as_if_they_were_real(site):
    before = contents(site.outside), contents(site.user)
    writes = site.job()
    seen = site.launch(HABITS + SHOW, first="import numpy, sqlite3, tarfile")
    assert (contents(site.outside), contents(site.user)) == before
    assert site.launch(SHOW, "timed") == site.for_real(SHOW)
    site.launch(HABITS, "saving", first="import numpy, sqlite3, tarfile")
    assert seen.endswith(site.launch(SHOW, "resumed"))
    assert writes.deleted == {f"{site.outside}/out/step_{step}/model" for step in (100, 200)}
    written = {
        f"{site.outside}/{name}" for name in ("a.txt", "b.txt", "latest", "out/step_300/model", "out/results.db")
    }
    assert written | {f"{site.user}/.history"} <= writes.written
    assert not [name for name in writes.written if ".tmp" in name or name.endswith("raw")]
    assert seen == site.for_real(HABITS + SHOW)


def test_python_needs_no_help_from_the_kernel(bare_site):
    before = contents(bare_site.outside)
    bare_site.job()
    bare_site.launch(HABITS, first="import numpy, sqlite3, tarfile")
    assert contents(bare_site.outside) == before


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_calls_behaves_as_it_would_for_real(bare_site, seed):
    code, before = f"SEED = {seed}\n{AT_RANDOM}{SHOW}", contents(bare_site.outside)
    bare_site.job()
    seen = bare_site.launch(code)
    assert contents(bare_site.outside) == before
    for line, real in zip(seen.splitlines(), bare_site.for_real(code).splitlines(), strict=True):
        assert line == real


def test_only_the_verified_launch_is_real_if_writes_are_kept(site):
    prune = "os.chdir(OUTSIDE); shutil.rmtree('out/step_100'); os.mkdir('out/new'); open('a.txt', 'a').write('+')"
    before, writes = site.for_real(SHOW), site.job(discard=False)
    left = site.launch(prune + SHOW)
    assert site.for_real(SHOW) == left != before
    assert site.launch(prune + SHOW, "saving") == left
    assert site.launch(SHOW + "os.remove(OUTSIDE / 'a.txt')", "resumed") == left
    for mode, other in ("verified", True), ("timed", False):
        assert site.launch(SHOW + prune, mode, other) == before
    assert site.for_real(SHOW) == left
    assert writes.deleted == {f"{site.outside}/out/step_100/model"} == writes.written - {f"{site.outside}/a.txt"}


def test_a_new_download_stays_but_nothing_in_a_cache_is_lost(site):
    site.job()
    site.launch("""
        hub = Path.home() / ".cache/hub"
        (hub / "new.part").write_text("new")
        (hub / "new.part").rename(hub / "new")
        (hub / "model.part").write_text("new")
        (hub / "model.part").replace(hub / "model")
        assert (hub / "model").read_text() == "new"
        shutil.rmtree(hub)
    """)
    assert [(site.user / ".cache/hub" / name).read_text() for name in ("new", "model")] == ["new", "old"]


def test_a_file_that_is_moved_to_the_temporary_folder_is_still_safe(bare_site):
    bare_site.job()
    bare_site.launch("Path(shutil.move(OUTSIDE / 'out', tempfile.mkdtemp()), 'step_100/model').write_text('new')")
    assert (bare_site.outside / "out/step_100/model").read_text() == "old"


def test_a_node_that_lacks_the_sandbox_makes_its_own(bare_site):
    before = contents(bare_site.home), contents(bare_site.outside)
    bare_site.job()
    with bare_site.sandboxes.for_helper(bare_site.case) as sandbox:
        code = "os.remove('train.py'); shutil.rmtree(OUTSIDE / 'out'); print(os.path.exists(HOME / 'train.py'))"
        assert bare_site.run(replace(sandbox, folder=sandbox.folder / "absent"), code) == "False\n"
    assert (contents(bare_site.home), contents(bare_site.outside)) == before


@pytest.mark.skipif(not redirects.is_possible(), reason="this kernel cannot hand over an open file")
def test_what_a_shell_redirects_is_thrown_away(bare_site):
    site = bare_site
    before, writes = (contents(site.outside), contents(site.home)), site.job()
    seen = site.launch("""
        line = f"mkdir {OUTSIDE}/logs; echo 1 > {OUTSIDE}/logs/0; echo 2 >> {OUTSIDE}/a.txt; echo 3 > cache/large.bin"
        inner = f"import os; os.system('echo 4 > {OUTSIDE}/b.txt')"
        assert os.system(f'{line}; {sys.executable} -c "{inner}" 2> /dev/null; exit 5') == 5 << 8
        for name in OUTSIDE / "logs/0", OUTSIDE / "a.txt", "cache/large.bin", OUTSIDE / "b.txt":
            print(open(name).read(), end="")
    """)
    assert (seen.split(), (contents(site.outside), contents(site.home))) == (["1", "old2", "3", "4"], before)
    assert {f"{site.outside}/a.txt", "cache/large.bin"} < writes.written


@needs_landlock
def test_what_cannot_be_diverted_is_refused(site):
    before = contents(site.outside)
    site.job()
    code = """
        import ctypes
        print(os.system(f"find {OUTSIDE} -delete") != 0, ctypes.CDLL(None).creat(bytes(OUTSIDE / "a.txt"), 0o666))
    """
    assert (site.launch(code), contents(site.outside)) == ("True -1\n", before)
