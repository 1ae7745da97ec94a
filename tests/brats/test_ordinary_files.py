"""Every ordinary way to name or save a case gives the same dataset as a clean copy."""

import gzip
import shutil

import nibabel
import numpy as np
import pytest

from nnunet_gmln.brats.importing import import_dataset
from tests.brats.support import CASE, FILES, SCANS, edit, file_of, read_with_nnunet, save, store_as, voxels_of


def renamed(pattern, suffixes=FILES):
    def rename(root):
        for old, new in zip(FILES, suffixes, strict=True):
            target = root / pattern.format(case=CASE, suffix=new)
            target.parent.mkdir(parents=True, exist_ok=True)
            file_of(root, old).rename(target)
        if not any((root / CASE).iterdir()):
            (root / CASE).rmdir()

    return rename


def edited(suffixes, change, **options):
    return lambda root: [edit(file_of(root, suffix), change, **options) for suffix in suffixes]


def stored_as(suffixes, orientation):
    return lambda root: [store_as(file_of(root, suffix), orientation) for suffix in suffixes]


def background(value):
    return edited(SCANS, lambda voxels: np.where(voxels == 0, value, voxels).astype(np.float32))


def unpacked(ending, keep):
    def unpack(root):
        path = file_of(root, "t2")
        content = gzip.decompress(path.read_bytes())
        if not keep:
            path.unlink()
        path.with_name(f"{CASE}_t2{ending}").write_bytes(content)

    return unpack


def extra_files(root):
    for name in ("mask.nii.gz", f"{CASE}_flair_bet.nii.gz", f"{CASE}_brain_seg.nii.gz", f"{CASE}.nii.gz"):
        save(root / CASE / name, np.ones((3, 3, 3), np.uint8))
    (root / "survival_info.csv").write_text("id,age\n")
    (root / CASE / f"._{CASE}_t1.nii.gz").write_bytes(b"\0\5\26\7")
    shutil.copytree(root / CASE, root / "__MACOSX" / "BraTS2021_00009")
    (root / "loop").symlink_to(root)


def scaled_int16(root):
    image = nibabel.load(file_of(root, "t1"))
    scaled = nibabel.Nifti1Image(np.asarray(image.dataobj) * 4 - 40, image.affine)
    scaled.header.set_slope_inter(0.25, 10)
    nibabel.save(scaled, file_of(root, "t1"))


def big_endian(root):
    image = nibabel.load(file_of(root, "t1"))
    save(file_of(root, "t1"), np.asarray(image.dataobj), image.affine, header=image.header.as_byteswapped())


def faint(voxels):
    return np.random.default_rng(0).normal(0, 0.1, voxels.shape).astype(np.float32) * (voxels == 0)


def second_version(root):
    image = nibabel.load(file_of(root, "t1"))
    nibabel.save(nibabel.Nifti2Image(np.asarray(image.dataobj), image.affine), file_of(root, "t1"))


def qform_only_label(root):
    image = nibabel.load(file_of(root, "seg"))
    label = nibabel.Nifti1Image(np.asarray(image.dataobj), None)
    label.set_qform(image.affine, code=1)
    nibabel.save(label, file_of(root, "seg"))


VARIANTS = {
    "nii": unpacked(".nii", keep=False),
    "nii beside nii.gz": unpacked(".nii", keep=True),
    "unpacked under its old name": unpacked(".nii.gz", keep=False),
    "letter case": renamed("{case}/{case}_{suffix}.Nii.GZ", ("T1", "T1CE", "t2", "Flair", "SEG")),
    "letter case of the case": lambda root: file_of(root, "t1").rename(
        root / CASE / "brats2021-00000_t1.nii.gz"
    ),
    "hyphens and 2023 names": renamed("{case}/{case}-{suffix}.nii.gz", ("t1n", "t1c", "t2w", "t2f", "seg")),
    "t1gd": renamed("{case}/{case}_{suffix}.nii.gz", ("t1", "t1Gd", "t2", "T2_FLAIR", "seg")),
    "bare names": renamed("{case}/{suffix}.nii.gz", ("t1", "t1c", "t2", "flair", "seg")),
    "folder named otherwise": renamed("patient one/{case}_{suffix}.nii.gz"),
    "flat": renamed("{case}_{suffix}.nii.gz"),
    "nested, with spaces and accents": renamed("Données été/HGG [1]/{case}/{case}_{suffix}.nii.gz"),
    "a folder for each modality": renamed("{suffix}/{case}_{suffix}.nii.gz"),
    "folders named as files": renamed("{case}/{case}_{suffix}.nii/000123_final.nii.gz"),
    "case 355 of 2020": lambda root: file_of(root, "seg").rename(root / CASE / "W39_1998.09.19_Segm.nii"),
    "extra files": extra_files,
    "float labels": edited(["seg"], lambda voxels: voxels.astype(np.float64)),
    "scaled labels": edited(["seg"], lambda voxels: voxels.astype(np.float32), dtype=np.int16),
    "scaled int16": scaled_int16,
    "big-endian": big_endian,
    "fourth dimension of size 1": edited(["t1ce", "seg"], lambda voxels: voxels[..., None]),
    "NaN background": background(np.nan),
    "background of 0.001": background(0.001),
    "negative background": background(-1024),
    "background as bright as tissue": background(500),
    "offset": edited(SCANS, lambda voxels: voxels - 1000),
    "faint noise in the background": edited(
        SCANS, lambda voxels: np.where(voxels == 0, faint(voxels), voxels)
    ),
    "NIfTI-2": second_version,
    "RAS": stored_as(FILES, "RAS"),
    "sagittal": stored_as(FILES, "PIR"),
    "one channel sagittal": stored_as(["t1"], "ASL"),
    "label in RAS": stored_as(["seg"], "RAS"),
    "qform and sform codes": qform_only_label,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_clean_dataset(variant, download, raw):
    scans, properties = read_with_nnunet(file_of(download, suffix) for suffix in SCANS)
    label, _ = read_with_nnunet([file_of(download, "seg")])
    VARIANTS[variant](download)

    dataset = import_dataset(download, 1).folder

    assert [path.name for path in (dataset / "labelsTr").iterdir()] == [f"{CASE}.nii.gz"]
    assert not (dataset / "imagesTs").exists()
    for paths, expected in (("imagesTr/*", scans), ("labelsTr/*", np.where(label == 4, 3, label))):
        found, found_properties = read_with_nnunet(sorted(dataset.glob(paths)))
        np.testing.assert_array_equal(found, expected)
        for key in ("spacing", "origin", "direction"):
            np.testing.assert_allclose(
                found_properties["sitk_stuff"][key], properties["sitk_stuff"][key], atol=1e-4
            )


def test_cases_keep_their_storage_order_as_the_challenge_compares_arrays(download, raw):
    store_as(file_of(download, "t1"), "RAS")
    dataset = import_dataset(download, 1).folder
    stored = voxels_of(dataset / "imagesTr" / f"{CASE}_0003.nii.gz")
    np.testing.assert_array_equal(stored, voxels_of(file_of(download, "flair")))


@pytest.mark.parametrize("suffixes", [FILES, ["t2"]])
def test_a_tiny_shear_is_evened_out_for_nnunet(suffixes, download, raw):
    scans, _ = read_with_nnunet(file_of(download, suffix) for suffix in SCANS)
    for path in (file_of(download, suffix) for suffix in suffixes):
        affine = nibabel.load(path).affine
        affine[0, 1] += 0.002 * 4
        save(path, voxels_of(path), affine)
    found, _ = read_with_nnunet(sorted(import_dataset(download, 1).folder.glob("imagesTr/*")))
    np.testing.assert_array_equal(found, scans)
