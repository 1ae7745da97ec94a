import pytest

from nnunet_gmln.brats.phantoms import write_phantoms


@pytest.fixture
def scans(tmp_path):
    """Three unseen cases."""
    write_phantoms(tmp_path / "scans", 3, shape=(24, 28, 20), seed=1)
    return tmp_path / "scans"
