"""What would break an install, and can be seen without making one."""

from importlib import metadata

import tomllib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.support import REPOSITORY


def test_every_package_is_listed():
    listed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(REPOSITORY).parts) for path in REPOSITORY.glob("suite/**/__init__.py")}
    assert found ^ set(listed) == {"suite.conf", "suite.models"}


def test_no_pin_for_python_3_10_has_dropped_it():
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    applying = [pin for pin in pins if not pin.marker or pin.marker.evaluate({"python_version": "3.10"})]
    needs = {canonicalize_name(each.name): each.metadata.get("Requires-Python") for each in metadata.distributions()}
    dropped = [
        pin.name for pin in applying if "3.10.13" not in SpecifierSet(needs.get(canonicalize_name(pin.name)) or "")
    ]
    assert dropped == [], 'Add to their pins: ; python_version >= "3.11"'
