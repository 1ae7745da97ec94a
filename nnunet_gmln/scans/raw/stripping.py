"""Where the brain is: by deepbet's network, or by the user's own mask."""

import threading
import warnings
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from packaging.version import Version

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.volumes import Volume, read_volume

_BRAIN_ML = (250, 2600)
_MARGIN_MM = 1  # Halves the tumour that is cut away. A wider rim of dark bone shifts the normalisation.
_LOCK = threading.Lock()  # The extractor keeps state during a run, which also takes over a gigabyte.
_GIVE_A_MASK = "give a brain mask of your own (brain_mask=FILE, or that column of a table)"


def find_brain(head: np.ndarray) -> np.ndarray:
    """For a T1-weighted head in LPS order with 1 mm voxels. Empty if nothing looks like a brain."""
    if not find_spec("deepbet") or Version(version("torch")) >= Version("2.16.dev0"):
        raise InputError(
            "Removing the skull needs deepbet, and for it a PyTorch before 2.16. "
            f'Run pip install ".[raw]" in the clone, or {_GIVE_A_MASK}.'
        )
    image = nibabel.Nifti1Image(head.T, np.diag([-1, -1, 1, 1]))
    with _LOCK:
        extractor = _extractor()
        try:
            mask = extractor.run(image, n_dilate=_MARGIN_MM)[1]
        except (AssertionError, ValueError):  # its two ways to find nothing
            return np.zeros(head.shape, bool)
    return np.ascontiguousarray(np.asarray(mask.dataobj).T != 0)


def check_brain(brain: np.ndarray, source: str) -> None:
    if not _BRAIN_ML[0] <= (millilitres := np.count_nonzero(brain) / 1000) <= _BRAIN_ML[1]:
        raise InputError(
            f"{source}: the brain that was found in it has {millilitres:,.0f} mL; check that it is a T1-weighted "
            f"head with the right voxel size and orientation, or {_GIVE_A_MASK}"
        )


def read_brain_mask(path: Path) -> Volume:
    """Any label counts as brain, and so does a probability of over a half."""
    mask = read_volume(path)
    inside = (mask.voxels > 0.5).view(np.uint8)
    if not _BRAIN_ML[0] <= (millilitres := np.count_nonzero(inside) * mask.grid.voxel_ml) <= _BRAIN_ML[1]:
        raise InputError(f"{path}: is not a brain mask, as it marks {millilitres:,.0f} mL")
    return Volume(inside, mask.grid)


@cache
def _extractor() -> Any:
    from deepbet import BrainExtraction

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.load")
        # On the GPU it would run in a reader's thread, and spoil a graph that is being captured there.
        return BrainExtraction(no_gpu=True)
