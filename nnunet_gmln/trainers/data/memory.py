"""How much memory the case cache may take, on the host and on the GPU."""

import os
from collections.abc import Iterator
from math import inf
from pathlib import Path

import psutil
import torch

from nnunet_gmln.errors import InputError

GB = 2**30

_SMALLEST_HOST_RESERVE = 4 * GB
_SMALLEST_DEVICE_RESERVE = 8 * GB  # nnU-Net plans a run to fit this
_CGROUP_FILES = (  # mount, limit, usage, and the keys of memory.stat for file cache that can be dropped
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def configured_budget(variable: str) -> float:
    """Bytes allowed by an environment variable in GB; unlimited if it is not set."""
    value = os.environ.get(variable)
    try:
        return float(value) * GB if value else inf
    except ValueError:
        raise InputError(f"{variable} must be a number of gigabytes, not {value!r}.") from None


def spare_host_bytes(system_root: Path = Path("/")) -> float:
    """What can be taken now and leave a quarter, or 4 GB, of every limit. Other runs' caches count as used."""
    machine = psutil.virtual_memory()
    limits = [
        (machine.total, machine.total - machine.available),
        *_cgroup_limits(system_root),
        *_slurm_limits(),
    ]
    return min(limit - used - max(_SMALLEST_HOST_RESERVE, limit / 4) for limit, used in limits)


def spare_device_bytes(device: torch.device, cached: int) -> float:
    """What can be taken now and leave room for another run to start. Negative once that room is gone."""
    free, _ = torch.cuda.mem_get_info(device)
    return free - max(_SMALLEST_DEVICE_RESERVE, torch.cuda.memory_reserved(device) - cached)


def _cgroup_limits(system_root: Path) -> Iterator[tuple[int, int]]:
    """Limit and use of this process's control groups and their parents: a container's, or a Slurm job's."""
    membership = system_root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, path = line.split(":", 2)
        for mount, limit_file, usage_file, cache_keys in _CGROUP_FILES:
            if mount not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            for group in (system_root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
                if (group / limit_file).is_file() and (
                    limit := (group / limit_file).read_text().strip()
                ) != "max":
                    statistics = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                    droppable = sum(int(statistics.get(key, 0)) for key in cache_keys)
                    yield int(limit), int((group / usage_file).read_text()) - droppable


def _slurm_limits() -> Iterator[tuple[int, int]]:
    """For clusters that enforce the request by polling instead of with control groups."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", per_cpu)):
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        yield megabytes * 2**20, ranks * psutil.Process().memory_info().rss
