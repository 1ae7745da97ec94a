"""Edits phantoms into files as people really have them, and finds the real data where there is any."""

import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from scipy import ndimage

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs real BraTS data")

CASE = "BraTS2021_00000"
SCANS = ("t1", "t1ce", "t2", "flair")
FILES = (*SCANS, "seg")


def file_of(root, suffix, case=CASE):
    return root / case / f"{case}_{suffix}.nii.gz"


def voxels_of(path):
    return np.asarray(nibabel.load(path).dataobj)


def save(path, voxels, affine=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine, **options), path)
    return path


def edit(path, change, **options):
    save(path, change(voxels_of(path)), nibabel.load(path).affine, **options)


def shift(path, millimetres):
    affine = nibabel.load(path).affine
    affine[0, 3] += millimetres
    save(path, voxels_of(path), affine)


def store_as(path, orientation):
    image = nibabel.load(path)
    turned = image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(orientation)))
    save(path, np.asarray(turned.dataobj), turned.affine)


def with_skull(voxels):
    """Dark bone and bright scalp, in a head too small to be caught by its volume."""
    depth = ndimage.distance_transform_edt(voxels == 0)
    return np.select([depth == 0, depth <= 1, depth <= 2], [voxels, 60, 900], 0).astype(voxels.dtype)


def read_with_nnunet(paths):
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient

    return SimpleITKIOWithReorient().read_images([str(path) for path in paths])


def use_nnunet_folders(folder, monkeypatch):
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(name, str(folder / name))
    return folder / "nnUNet_raw"


def run_without_torch(*arguments):
    """Runs the command line, and fails it if it has imported torch."""
    program = (
        "import atexit, os, sys; atexit.register(lambda: 'torch' in sys.modules and os._exit(99)); "
        "from nnunet_gmln.cli.main import main; main()"
    )
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True
    )
