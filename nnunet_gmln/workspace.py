"""nnU-Net's three folders, and the datasets in them."""

import os
from pathlib import Path
from typing import Literal, get_args

from nnunet_gmln.errors import InputError

Folder = Literal["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"]
FOLDERS: tuple[Folder, ...] = get_args(Folder)


def root(folder: Folder) -> Path:
    if not os.environ.get(folder):
        raise InputError(
            f"The environment variable {folder} is not set. Set it: export {folder}=/path/to/{folder}"
        )
    return Path(os.environ[folder])


def dataset_name(dataset: str | int) -> str:
    """`Dataset501_Name` for an id or a full name."""
    from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name

    try:
        return str(maybe_convert_to_dataset_name(dataset))
    except (RuntimeError, ValueError) as error:
        raise InputError(str(error)) from None


def dataset_folder(folder: Folder, dataset: str | int) -> Path:
    return root(folder) / dataset_name(dataset)


def optional_dataset_folder(folder: Folder, name: str) -> Path | None:
    """A cluster may hold only the preprocessed data, and a laptop only the results."""
    return root(folder) / name if os.environ.get(folder) else None


def environment_for(workspace: Path) -> dict[str, str]:
    """The variables that put all three folders under `workspace`."""
    return {folder: str(workspace / folder) for folder in FOLDERS}
