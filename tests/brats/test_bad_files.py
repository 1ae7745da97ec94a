"""Every bad file is refused with its case, its name and the cause, and nothing is written."""

import gzip
import shutil

import nibabel
import numpy as np
import pytest

from nnunet_gmln.brats.importing import import_dataset
from nnunet_gmln.errors import InputError
from tests.brats.support import CASE, edit, file_of, save, shift, voxels_of, with_skull


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def edited(change):
    return lambda path: edit(path, change)


def with_header(**fields):
    def change(content):
        content = gzip.decompress(content)
        header = nibabel.Nifti1Header(content[:348])
        for name, value in fields.items():
            header[name] = value
        return header.binaryblock + content[348:]

    return rewritten(change)


def noisy(voxels):
    return np.where(voxels == 0, np.random.default_rng(0).integers(0, 30, voxels.shape, np.int16), voxels)


def differing_copy(path):
    save(path.with_suffix(""), voxels_of(path) * 2, nibabel.load(path).affine)


def with_brain(label):
    return (voxels_of(str(label).replace("_seg.", "_t1.")) != 0).astype(np.uint8)


def broken_link(path):
    path.unlink()
    path.symlink_to("gone")


FAULTS = {
    "gzip cut short": ("t1", rewritten(lambda content: content[: len(content) // 2]), "cut short"),
    "gzip without its checksum": ("t1", rewritten(lambda content: content[:-4]), "cut short"),
    "wrong checksum": ("t1", rewritten(lambda content: content[:-8] + b"\1\2\3\4" + content[-4:]), "damaged"),
    "plain file cut short": ("seg", rewritten(lambda content: gzip.decompress(content)[:-9]), "cut short"),
    "empty file": ("t2", rewritten(lambda content: b""), "empty"),
    "web page": ("t2", rewritten(lambda content: b"\n<!DOCTYPE html><html>Sign in</html>"), "web page"),
    "Git LFS pointer": ("t2", rewritten(lambda content: b"version https://git-lfs"), "not a NIfTI"),
    "broken link": ("t2", broken_link, "cannot be read"),
    "too large": ("t1", with_header(dim=[3, 9000, 9000, 9000, 1, 1, 1, 1]), "past the limit"),
    "colour": ("t1", with_header(datatype=128), "not real numbers"),
    "sheared": ("t1", with_header(srow_x=[-4, 3, 0, 0]), "orthonormal"),
    "a slice": ("t1", edited(lambda voxels: voxels[..., 20]), "not a 3-D"),
    "a time series": ("t1", edited(lambda voxels: np.stack([voxels] * 2, -1)), "2 volumes"),
    "all zero": ("flair", edited(np.zeros_like), "FLAIR is empty"),
    "nearly empty": ("flair", edited(lambda voxels: voxels * (np.arange(40) == 20)), "nearly empty"),
    "infinite": ("flair", edited(lambda voxels: np.where(voxels > 900, np.inf, voxels)), "infinite"),
    "another size": ("t1", edited(lambda voxels: voxels[1:]), "another grid"),
    "another origin": ("t2", lambda path: shift(path, 2), "another grid"),
    "skull": ("t1", edited(with_skull), "scalp and skull"),
    "head": (
        "t2",
        edited(
            lambda voxels: np.pad(voxels[4:-4] + 100 + 10 * noisy(0 * voxels[4:-4]), ((4, 4), (0, 0), (0, 0)))
        ),
        "not skull-stripped",
    ),
    "noisy background": ("t1ce", edited(noisy), "background is noisy"),
    "two spellings": ("t1ce", lambda path: shutil.copy(path, path.with_name("t1gd.nii.gz")), "2 candidates"),
    "two contents": ("t1ce", differing_copy, "2 candidates"),
    "unknown label": ("seg", edited(lambda voxels: np.where(voxels == 4, 3, voxels)), "label 3"),
    "probabilities": ("seg", edited(lambda voxels: voxels / 8), "not a label map"),
    "label's header": ("seg", lambda path: shift(path, 40), "--trust-voxel-order"),
    "brain mask as the label": ("seg", lambda path: edit(path, lambda _: with_brain(path)), "brain mask"),
    "two voxel sizes": ("t1", with_header(pixdim=[1, 4, 4, 6, 1, 1, 1, 1]), "two voxel sizes"),
    "another channel's copy": (
        "t1ce",
        lambda path: shutil.copy(str(path).replace("t1ce", "t1"), path),
        "same image",
    ),
    "label beside the brain": (
        "seg",
        edited(lambda voxels: np.pad(voxels[:3, :3, :3] + 1, ((0, 37), (0, 45), (0, 37)))),
        "outside",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_named(fault, download, raw):
    suffix, spoil, cause = FAULTS[fault]
    spoil(file_of(download, suffix))
    with pytest.raises(InputError, match=f"{CASE}: .*{CASE}_{suffix}.nii.*{cause}"):
        import_dataset(download, 1)
    assert not any(raw.iterdir())


def test_missing_channel(download, raw):
    file_of(download, "t1ce").unlink()
    with pytest.raises(InputError, match=f"{CASE}: .*T1ce is missing"):
        import_dataset(download, 1)


def test_case_folder_without_usable_files_is_not_dropped(download, raw):
    (download / "BraTS2021_00007").mkdir()
    with pytest.raises(InputError, match=r"BraTS2021_00007: .*T1, T1ce, T2, FLAIR is missing"):
        import_dataset(download, 1)


def test_another_cases_label_is_not_adopted(download, raw):
    file_of(download, "seg").rename(download / CASE / "BraTS2021_00001_seg.nii.gz")
    with pytest.raises(InputError, match=r"BraTS2021_00001: .*missing"):
        import_dataset(download, 1)


def test_no_usable_file(tmp_path, raw):
    (tmp_path / "download").mkdir()
    (tmp_path / "download" / "archive.zip").touch()
    with pytest.raises(InputError, match="no usable scan"):
        import_dataset(tmp_path / "download", 1)


def test_numbered_files_do_not_tell_their_modality(download, raw):
    images = import_dataset(download, 1).folder
    with pytest.raises(InputError, match="does not tell the modality"):
        import_dataset(images, 2)
