"""Runs nnU-Net's commands, and ours, from the environment that we are installed in."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping

from nnunet_gmln.errors import InputError


def executable(name: str) -> str:
    """Ours comes first, also when its environment is not activated."""
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        raise InputError(f"{name} is not installed. `nnunet-gmln doctor` checks the installation.")
    return found


def run(*command: object, environment: Mapping[str, str]) -> str:
    """Returns the command's output, which is shown only if it fails."""
    words = [str(word) for word in command]
    finished = subprocess.run(
        [executable(words[0]), *words[1:]],
        env=os.environ | dict(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if finished.returncode != 0:
        raise InputError(
            f"`{shlex.join(words)}` failed with status {finished.returncode}:\n{finished.stdout[-3000:]}"
        )
    return finished.stdout
