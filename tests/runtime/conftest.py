from functools import partial

import pytest
import torch

from nnunet_gmln.runtime.verdicts import CACHE_VARIABLE


@pytest.fixture(autouse=True)
def no_stored_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "verdicts"))


@pytest.fixture
def broken_compiler(monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
