"""The settings of a whole process that make a device fast. Trainers and predictors ask for them."""

import os

import torch

from nnunet_gmln.runtime.allocator import reuse_freed_memory
from nnunet_gmln.runtime.threads import share_cores
from nnunet_gmln.runtime.verdicts import cache_folder


def prepare_process(device: torch.device) -> None:
    if device.type == "cpu":
        reuse_freed_memory()
        share_cores()
        return
    torch.backends.cudnn.benchmark = True
    if not os.access(os.path.expanduser("~"), os.W_OK) and (folder := cache_folder()):
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))  # its default is in the home folder
