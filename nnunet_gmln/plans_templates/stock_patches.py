"""Stands in for functions that nnU-Net's commands call before any trainer of ours has a say."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnunet_gmln.files import read_json


def replace_in_nnunet(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """In each module of nnU-Net that has imported it by name, the running script included."""
    for name, module in tuple(sys.modules.items()):
        is_nnunets = name == "__main__" or name.startswith("nnunetv2.")
        if is_nnunets and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)


def read_json_as_editors_save_it() -> None:
    """nnU-Net's own reader ends in a traceback on a byte order mark, and names no file."""
    if stocks := sys.modules.get("batchgenerators.utilities.file_and_folder_operations"):
        replace_in_nnunet(stocks.load_json, _load_json)


def _load_json(file: str) -> Any:
    return read_json(Path(file))
