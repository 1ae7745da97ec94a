"""One small dataset and its trained models, made with the real commands and shared by all tests."""

import os
import shutil

import pytest
import torch

os.environ.setdefault("nnUNet_def_n_proc", "1")  # each of nnU-Net's workers imports torch
os.environ.setdefault("nnUNet_n_proc_DA", "1")
for name in ("NNUNET_GMLN_ACCELERATE", "NNUNET_GMLN_MODULES"):
    os.environ.pop(name, None)
if "PYTEST_XDIST_WORKER" in os.environ:  # a core each
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def own_verdicts(tmp_path_factory):
    os.environ["NNUNET_GMLN_CACHE"] = str(tmp_path_factory.mktemp("verdicts"))


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory):
    from tests.lab import Lab

    folder = tmp_path_factory.getbasetemp()
    return Lab.create((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "lab")


@pytest.fixture
def lab(shared_lab, monkeypatch):
    """The preprocessed phantoms, with nnU-Net's variables pointing at them."""
    for name, folder in shared_lab.environment.items():
        monkeypatch.setenv(name, folder)
    return shared_lab


@pytest.fixture
def scratch_lab(lab, monkeypatch, tmp_path):
    """The same with an empty results folder."""
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    return lab


@pytest.fixture
def own_lab(shared_lab, monkeypatch, tmp_path):
    """A copy of the raw and preprocessed data to change, with no results."""
    lab = type(shared_lab)(tmp_path / "lab")
    for name, folder in lab.environment.items():
        monkeypatch.setenv(name, folder)
        if name != "nnUNet_results":
            shutil.copytree(shared_lab.root / name, folder)
    return lab


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr("nnunet_gmln.trainers.fast.plot_progress", lambda *_: None)
