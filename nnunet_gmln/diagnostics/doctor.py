"""Looks at the installation, and says how to mend what is wrong."""

import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

import nnunet_gmln
from nnunet_gmln import workspace

_PACKAGES = ("nnunetv2", "torch", "dynamic-network-architectures", "batchgeneratorsv2", "SimpleITK")
_EXTERNAL_TRAINERS = Path(nnunet_gmln.__file__).parent / "ext_trainer"

# A fresh interpreter that has not imported us sees what nnUNetv2_train sees.
_FIND_TRAINERS = """
import sys
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
for name in sys.argv[1:]:
    try:
        print("found", recursive_find_trainer_class_by_name(name).__name__)
    except RuntimeError:
        pass
"""


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str | None = None


def examine() -> Iterator[Finding]:
    yield from _versions()
    yield from _folders()
    try:
        yield from _device()
        yield from _trainers()
    except (ImportError, RuntimeError) as error:
        yield Finding("imports", str(error), "Reinstall into a fresh environment: pip install .")


def _versions() -> Iterator[Finding]:
    yield Finding("python", sys.version.split()[0])
    yield Finding("nnunet-gmln", version("nnunet-gmln"))
    for requirement in map(Requirement, requires("nnunet-gmln") or ()):
        if requirement.name in _PACKAGES and requirement.marker is None:  # not what an extra asks for
            fix = f"pip install '{requirement}'"
            try:
                installed = version(requirement.name)
            except PackageNotFoundError:
                yield Finding(requirement.name, "missing", fix)
            else:
                fits = requirement.specifier.contains(installed, prereleases=True)
                yield Finding(requirement.name, installed, None if fits else fix)


def _folders() -> Iterator[Finding]:
    for name in workspace.FOLDERS:
        folder = os.environ.get(name)
        if not folder:
            yield Finding(name, "not set", f"export {name}=/path/to/{name}")
        elif not Path(folder).is_dir():
            yield Finding(name, f"{folder} does not exist", f'mkdir -p "${name}"')
        else:
            yield Finding(
                name, folder, None if os.access(folder, os.W_OK) else "Choose a folder that you can write to."
            )


def _device() -> Iterator[Finding]:
    from nnunet_gmln.runtime.hardware import choose_device, device_name
    from nnunet_gmln.runtime.paths import VARIABLE, requested_words
    from nnunet_gmln.runtime.verdicts import CACHE_VARIABLE, cache_folder

    device = choose_device(None)
    advice = "; no GPU, so give nnU-Net's commands `-device cpu`" if device.type == "cpu" else ""
    yield Finding("device", f"{device_name(device)}{advice}")
    forced = requested_words() is not None
    yield Finding("fast paths", f"{VARIABLE}={os.environ[VARIABLE]}" if forced else "chosen by trial")
    folder = cache_folder()
    yield Finding(
        "stored trials", str(folder), None if folder else f"export {CACHE_VARIABLE}=/a/writable/folder"
    )


def _trainers() -> Iterator[Finding]:
    from nnunet_gmln.trainers.named import TRAINERS

    search = subprocess.run(
        [sys.executable, "-c", _FIND_TRAINERS, *TRAINERS], capture_output=True, text=True, check=False
    )
    fix = f"The start-up hook does not run. Reinstall with pip, or: export nnUNet_extTrainer={_EXTERNAL_TRAINERS}"
    for name in TRAINERS:
        found = f"found {name}" in search.stdout.splitlines()
        yield Finding(name, "resolves" if found else "nnU-Net does not find it", None if found else fix)
