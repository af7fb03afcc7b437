import pytest

from suite.config import tree
from suite.config.composer import Composer


@pytest.fixture
def compose(tmp_path):
    """Write the user's files, and give the cases that these overrides then make."""

    def compose(files, *typed, config_dir=None):
        for name, content in files.items():
            path = tmp_path / (config_dir or "suite_conf") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        composer = Composer(tree.working(tmp_path), config_dir)
        return [composer.case(each)[0] for each in composer.sweep(list(typed), True)]

    return compose
