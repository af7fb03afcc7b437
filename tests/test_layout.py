"""One word has one meaning, and the config names what the source holds."""

import ast
import re
from collections import defaultdict

from tests.support import REPOSITORY


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in REPOSITORY.glob("suite/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(path.relative_to(REPOSITORY)))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_no_type_alias_has_the_name_of_a_class():
    nodes = [node for path in REPOSITORY.glob("suite/**/*.py") for node in ast.parse(path.read_bytes()).body]
    assigned = {getattr(target, "id", "") for node in nodes if isinstance(node, ast.Assign) for target in node.targets}
    assert assigned & {node.name for node in nodes if isinstance(node, ast.ClassDef)} == set()


def test_every_target_in_the_config_is_a_class_that_exists():
    for path in REPOSITORY.glob("conf/**/*.yaml"):
        for module, names in re.findall(r"_target_: ([\w.]+)\.(\S+)", path.read_text()):
            source = REPOSITORY.joinpath(*module.removeprefix("suite." if ".models." in module else "").split("."))
            text = (source / "__init__.py" if source.is_dir() else source.with_suffix(".py")).read_text()
            for name in re.findall(r"[A-Z]\w+", names):
                assert re.search(rf"(class|import) {name}\b", text), path
