"""A header gives the grid that SimpleITK, and so nnU-Net, makes of it."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.volumes import as_volume, read_volume, write_volume

VOXELS = np.arange(60, dtype=np.int16).reshape(3, 4, 5)


def random_affine(random, sides):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(random_state=random).as_matrix() * sides * random.choice((-1, 1), 3)
    affine[:3, 3] = random.uniform(-200, 200, 3)
    return affine


def assert_same_grid(found, expected):
    assert found.size == expected.size
    for field in ("spacing", "origin", "direction"):
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(60))
def test_any_codes_and_units(seed, tmp_path):
    random = np.random.default_rng(seed)
    sides = random.uniform(0.4, 5, 3)
    qform = random_affine(random, sides)
    sform = qform.copy() if random.random() < 0.4 else random_affine(random, sides)
    qform_code, sform_code = random.integers(0, 3), random.integers(0, 5)
    if qform_code and random.random() < 0.3:
        sform[:3, 0] += 0.1 * sform[:3, 1]
    image = nibabel.Nifti1Image(VOXELS, None)
    image.header.set_qform(qform, int(qform_code))
    image.header.set_sform(sform, int(sform_code))
    image.header.set_xyzt_units(("mm", "unknown", "meter", "micron")[seed % 4])
    nibabel.save(image, tmp_path / "scan.nii")
    assert_same_grid(read_volume(tmp_path / "scan.nii").grid, Grid.of(sitk.ReadImage(tmp_path / "scan.nii")))


def test_images_in_memory_and_other_formats_lie_as_their_files(tmp_path):
    image = nibabel.Nifti1Image(VOXELS, random_affine(np.random.default_rng(0), (1, 2, 3)))
    nibabel.save(image, tmp_path / "scan.nii")
    nibabel.save(nibabel.Nifti2Image(VOXELS, image.affine), tmp_path / "second.nii.gz")
    from_sitk = as_volume(sitk.ReadImage(tmp_path / "scan.nii"))
    write_volume(tmp_path / "back.nii.gz", from_sitk.voxels, from_sitk, "2021")
    files = [read_volume(tmp_path / name) for name in ("second.nii.gz", "back.nii.gz")]
    for volume in (as_volume(image), as_volume((VOXELS, image.affine)), *files):
        assert_same_grid(volume.grid, from_sitk.grid)
        np.testing.assert_array_equal(volume.voxels, from_sitk.voxels)
        np.testing.assert_allclose(volume.affine, image.affine, atol=1e-4)
    assert [volume.edition for volume in files] == [None, "2021"]


@pytest.mark.parametrize(
    "image",
    [
        VOXELS,
        (VOXELS, np.eye(3)),
        (VOXELS, np.zeros((4, 4))),
        (VOXELS[0], np.eye(4)),
        (VOXELS * 1j, np.eye(4)),
    ],
)
def test_what_is_no_image_is_refused(image):
    with pytest.raises(InputError):
        as_volume(image)
