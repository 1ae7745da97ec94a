"""Files as people have them give the clean mask in physical space, and bad ones a message."""

import nibabel
import numpy as np
import pytest

from nnunet_gmln.brats.phantoms import write_phantoms
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction import Segmenter
from tests.brats.support import CASE, SCANS, file_of
from tests.brats.test_bad_files import FAULTS
from tests.brats.test_ordinary_files import VARIANTS


def mask_of(segmenter, source, path):
    segmenter.segment(source).save(path)
    return nibabel.as_closest_canonical(nibabel.load(path))


@pytest.fixture(scope="module")
def segmenter(shared_lab):
    return Segmenter(shared_lab.model(), preset="fast", folds=[0])


@pytest.fixture(scope="module")
def clean(segmenter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    write_phantoms(folder / "download", 1)
    return mask_of(segmenter, folder / "download", folder / "mask.nii.gz")


@pytest.fixture
def download(tmp_path):
    write_phantoms(tmp_path / "download", 1)
    return tmp_path / "download"


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants(variant, segmenter, clean, download, tmp_path):
    VARIANTS[variant](download)
    mask = mask_of(segmenter, download, tmp_path / "mask.nii.gz")
    assert len(np.unique(clean.get_fdata())) > 1
    np.testing.assert_array_equal(mask.get_fdata(), clean.get_fdata())
    np.testing.assert_allclose(mask.affine, clean.affine, atol=1e-3)


def test_files_named_by_modality(segmenter, clean, download, tmp_path):
    files = {
        name: file_of(download, suffix)
        for name, suffix in zip(("FLAIR", "t2w", "t1c", "T1"), SCANS[::-1], strict=True)
    }
    np.testing.assert_array_equal(
        mask_of(segmenter, files, tmp_path / "mask.nii.gz").get_fdata(), clean.get_fdata()
    )


@pytest.mark.parametrize("fault", [name for name, (suffix, _, _) in FAULTS.items() if suffix != "seg"])
def test_faults(fault, segmenter, download):
    suffix, spoil, cause = FAULTS[fault]
    spoil(file_of(download, suffix))
    with pytest.raises(InputError, match=f"{CASE}: .*{CASE}_{suffix}.nii.*{cause}"):
        segmenter.segment(download)
