import pytest

from suite.runtime.sandbox import survey
from tests.sandboxes import Site, can_mount


@pytest.fixture(params=["mounted", "unmounted"])
def site(request, tmp_path, monkeypatch):
    if request.param == "mounted" and not can_mount():
        pytest.skip("this system allows no mount namespace")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(survey, "MOST_IN_FOLDER", 20)
    return Site(tmp_path, request.param == "mounted")


@pytest.fixture
def bare_site(tmp_path):
    """With no help from the kernel."""
    return Site(tmp_path, mounting=False, confining=False)
