import pytest

from nnunet_gmln.runtime.verdicts import CACHE_VARIABLE


@pytest.fixture(autouse=True)
def no_stored_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "verdicts"))
