"""The stream of batches, the cache behind it, and its memory budget."""

import pytest
import torch

from nnunet_gmln.trainers.data import memory
from nnunet_gmln.trainers.data.cache import HOST_BUDGET_VARIABLE
from nnunet_gmln.trainers.data.memory import GB


def images(lab, seed, first_batch=0):
    trainer = lab.trainer()
    trainer.initialize()
    loader, _ = trainer.get_dataloaders()
    loader.start(seed, first_batch)
    batches = torch.stack([next(loader)["data"] for _ in range(12 - first_batch)])
    loader.close()
    return batches, trainer._cache.bytes_on["cpu"]


def test_the_seed_and_the_step_fix_the_data_whatever_is_cached(scratch_lab, monkeypatch):
    expected, cached = images(scratch_lab, (5, 0))
    assert not torch.equal(images(scratch_lab, (5, 1))[0], expected)
    assert torch.equal(images(scratch_lab, (5, 0), first_batch=7)[0], expected[7:])
    for budget in (0, cached / 2):
        monkeypatch.setenv(HOST_BUDGET_VARIABLE, str(budget / GB))
        actual, used = images(scratch_lab, (5, 0))
        assert torch.equal(actual, expected)
        assert budget / 3 <= used <= budget


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 8 * GB,
                "job/memory.current": 7 * GB,
                "job/memory.stat": f"inactive_file {6 * GB}",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/docker/x",
            {
                "memory/memory.limit_in_bytes": 8 * GB,
                "memory/memory.usage_in_bytes": GB,
                "memory/memory.stat": "rss 1",
            },
        ),
    ],
)
def test_the_budget_respects_a_control_group(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(
        memory.psutil, "virtual_memory", lambda: type("", (), {"total": 512 * GB, "available": 500 * GB})
    )
    for name, content in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.spare_host_bytes(tmp_path) == 3 * GB  # 8 allowed, 1 used, 4 kept free


def test_the_budget_respects_a_slurm_request(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1024")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert memory.spare_host_bytes() < 0
