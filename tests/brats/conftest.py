import pytest

from nnunet_gmln.brats.phantoms import write_phantoms
from tests.brats.support import use_nnunet_folders


@pytest.fixture
def raw(tmp_path, monkeypatch):
    return use_nnunet_folders(tmp_path, monkeypatch)


@pytest.fixture
def download(tmp_path):
    """One clean case of 2021."""
    write_phantoms(tmp_path / "download", 1)
    return tmp_path / "download"
