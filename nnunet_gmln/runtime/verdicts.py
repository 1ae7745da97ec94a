"""What trials have found, stored for each machine, set of versions and workload."""

import getpass
import hashlib
import json
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from time import time

import torch
from filelock import FileLock
from pydantic import BaseModel, Field, TypeAdapter

from nnunet_gmln.files import write_text
from nnunet_gmln.runtime.hardware import device_name
from nnunet_gmln.runtime.paths import RunPath
from nnunet_gmln.runtime.workload import Workload

CACHE_VARIABLE = "NNUNET_GMLN_CACHE"

_SECONDS_TO_TRUST_A_FAILURE = 24 * 3600  # a compiler gets installed, and a card is free again


class Outcome(BaseModel):
    seconds: float = 0  # of one call
    start_up: float = 0
    problem: str | None = None
    disagrees: bool = False  # the problem is a wrong result
    time: float = Field(default_factory=time)

    @property
    def is_current(self) -> bool:
        return self.problem is None or self.disagrees or time() - self.time < _SECONDS_TO_TRUST_A_FAILURE


_OUTCOMES = TypeAdapter(dict[str, Outcome])


class Verdict:
    """The outcomes of one workload, by path. Where nothing can be stored, they last as long as this."""

    def __init__(self, workload: Workload) -> None:
        identity = json.dumps([_machine(workload.device), workload.identity()])
        folder = cache_folder()
        self._file = folder and folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
        self.outcomes: dict[RunPath, Outcome] = {}
        self._read()

    def get(self, path: RunPath) -> Outcome | None:
        return self.outcomes.get(path)

    def record(self, path: RunPath, outcome: Outcome) -> None:
        self._read()
        self.outcomes[path] = outcome
        if self._file is not None:
            by_name = {str(path): outcome for path, outcome in self.outcomes.items()}
            with suppress(OSError):
                write_text(self._file, _OUTCOMES.dump_json(by_name, indent=2).decode())

    @contextmanager
    def locked(self, patience: float) -> Iterator[None]:
        """Waits for another process's trial, and takes over its findings. Raises filelock's Timeout."""
        lock = None if self._file is None else FileLock(self._file.with_suffix(".lock"))
        try:
            if lock is not None:
                lock.acquire(timeout=patience)
        except TimeoutError:
            self._read()
            raise
        except (OSError, NotImplementedError):  # a file system without locks
            lock = None
        self._read()
        try:
            yield
        finally:
            if lock is not None:
                lock.release()

    def _read(self) -> None:
        if self._file is not None:
            with suppress(OSError, ValueError):
                for name, outcome in _OUTCOMES.validate_json(self._file.read_bytes()).items():
                    if outcome.is_current:
                        self.outcomes[RunPath().with_words(name.split(","))] = outcome


def cache_folder() -> Path | None:
    """The first of the user's cache and the temporary folder that is writable and the user's own."""
    for folder in _cache_folders():
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid():
                tempfile.TemporaryFile(dir=folder).close()
                return folder
    return None


def _cache_folders() -> Iterator[Path]:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if named := os.environ.get(CACHE_VARIABLE):
        yield Path(named)
    elif os.path.isabs(user_cache):
        yield Path(user_cache, "nnunet-gmln")
    with suppress(OSError):
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        yield Path(tempfile.gettempdir(), f"nnunet-gmln-{user}")


def _machine(device: torch.device) -> list[object]:
    common = [
        device_name(device),
        platform.system(),
        platform.python_version(),
        torch.__version__,
        _our_code(),
    ]
    if device.type != "cuda":
        limits = [os.environ.get(name) for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")]
        return [*common, torch.get_num_threads(), torch.backends.cpu.get_cpu_capability(), limits]
    driver = Path("/proc/driver/nvidia/version")
    libraries = [torch.version.cuda, torch.backends.cudnn.version(), _version_of("triton")]
    return [*common, *libraries, driver.read_text() if driver.is_file() else None]


def _version_of(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


@cache
def _our_code() -> str:
    """The version number does not change between installations from a clone."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for part in ("architectures", "runtime", "trainers"):
        for source in sorted((package / part).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
