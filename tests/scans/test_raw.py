"""Raw scans of generated heads, whose true motion, brain and tumour are known."""

import re
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.image import imread

from nnunet_gmln.brats.editions import get_edition
from nnunet_gmln.brats.phantoms import draw_phantom
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.scans.names import MODALITIES
from nnunet_gmln.scans.raw import prepare_raw, stripping
from nnunet_gmln.scans.volumes import Volume, read_volume
from tests.brats.support import SHARED_DATA, needs_shared_data
from tests.scans.heads import grid, in_brain, in_tumour, points_of, scan, write_series
from tests.scans.test_table import printed

OBLIQUE = grid((84, 100, 38), (2.0, 2.0, 4.0), (10, 0, 4))
SAGITTAL = grid((64, 80, 56), (2.5, 2.5, 3.0), (0, 90, 0))
T1, T1CE, T2, FLAIR = range(4)


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def prepared(volumes, **options):
    return prepare_raw(
        {index: (f"file {index}", each) for index, each in volumes.items()}, MODALITIES, **options
    )


def tumour_in(raw, channel=FLAIR):
    return (raw.given[channel][1].voxels > 750) & in_brain(points_of(raw.grid) * 1.05)


def write_mask(path, on, inside):
    sitk.WriteImage(on.image(inside.astype(np.uint8)), path)
    return path


@pytest.fixture(scope="module")
def anchor():
    return scan("T1ce", OBLIQUE)


@pytest.fixture(scope="module")
def brain_mask(tmp_path_factory):
    return write_mask(tmp_path_factory.mktemp("mask") / "brain.nii", OBLIQUE, in_brain(points_of(OBLIQUE)))


@pytest.fixture(scope="module")
def raw(anchor, brain_mask):
    flair = scan("FLAIR", SAGITTAL, degrees=(7, -4, 9), shift=(6, -9, 8))
    return prepared({FLAIR: flair, T1CE: anchor}, brain_mask=brain_mask)


def test_channels_are_registered_and_stripped_on_one_grid(raw):
    points = points_of(raw.grid)
    assert (raw.grid.spacing, raw.grid.orientation, list(raw.given)) == ((1, 1, 1), "LPS", [T1CE, FLAIR])
    assert dice(tumour_in(raw), in_tumour(points)) > 0.9
    for _, volume in raw.given.values():
        assert volume.grid == raw.grid
        assert dice(volume.voxels != 0, in_brain(points)) > 0.98
    assert raw.flags == ("thick slices: T1ce 4 mm",)


def test_labels_and_probabilities_go_back_to_the_t1ce(raw, anchor):
    tumour, truth = in_tumour(points_of(raw.grid)), in_tumour(points_of(OBLIQUE))
    labels = raw.to_template(tumour * np.uint8(4))
    probabilities = raw.to_template(np.float32([~tumour, tumour]))
    assert raw.template is anchor
    assert (labels.dtype, np.unique(labels).tolist()) == (np.uint8, [0, 4])
    assert min(dice(labels == 4, truth), dice(probabilities[1] > 0.5, truth)) > 0.95
    np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-5)


def test_the_picture_has_the_outline_and_the_edges(raw, tmp_path):
    raw.write_picture(tmp_path / "case.png")
    red, _, blue, _ = np.moveaxis(imread(tmp_path / "case.png")[:-40], -1, 0)
    first_row = len(red) // 2 - 10
    assert (red - blue > 0.5)[:first_row].any()
    assert (blue - red > 0.4)[first_row:].any()
    assert not (blue - red > 0.4)[:first_row].any()


def test_a_header_that_puts_the_head_far_away_is_overcome_by_another_start():
    far = scan("FLAIR", SAGITTAL, degrees=(0, 0, 12))
    far = Volume(far.voxels, replace(SAGITTAL, origin=tuple(np.add(SAGITTAL.origin, (300, 0, -90)))))
    raw = prepared({T1: scan("T1", OBLIQUE), FLAIR: far}, strip=False)
    assert dice(tumour_in(raw), in_tumour(points_of(raw.grid))) > 0.9
    assert np.count_nonzero(raw.given[T1][1].voxels) > 0.99 * np.prod(raw.grid.size)


def test_a_mask_moves_with_the_channel_that_it_was_drawn_on(anchor, tmp_path):
    shift = (0, 9, -8)
    mask = write_mask(tmp_path / "brain.nii", SAGITTAL, in_brain(points_of(SAGITTAL) - shift))
    raw = prepared({T1CE: anchor, T2: scan("T2", SAGITTAL, shift=shift)}, brain_mask=mask)
    assert dice(raw.given[T1CE][1].voxels != 0, in_brain(points_of(raw.grid))) > 0.98


def test_another_persons_scan_is_refused(anchor, brain_mask):
    other = scan("T2", SAGITTAL, degrees=(0, 0, 180), person=1)
    with pytest.raises(InputError, match="file 2: T2 could not be registered to T1ce"):
        prepared({T1CE: anchor, T2: other}, brain_mask=brain_mask)


def test_a_mirrored_channel_is_refused_unless_trusted(anchor, brain_mask):
    t2 = scan("T2", OBLIQUE, degrees=(0, 3, 6))
    volumes = {T1CE: anchor, T2: Volume(t2.voxels[..., ::-1], OBLIQUE)}
    with pytest.raises(InputError, match="mirrored"):
        prepared(volumes, brain_mask=brain_mask)
    assert "mirrored" in prepared(volumes, brain_mask=brain_mask, trust=True).flags[0]


def test_unusable_input_names_its_cause(anchor, tmp_path, monkeypatch):
    tumour = write_mask(tmp_path / "seg.nii", OBLIQUE, in_tumour(points_of(OBLIQUE)))
    with pytest.raises(InputError, match=r"seg\.nii: is not a brain mask, as it marks 2\d mL"):
        prepared({T1CE: anchor}, brain_mask=tumour)
    with pytest.raises(InputError, match="only with a T1 or T1ce"):
        prepared({T2: anchor})
    with pytest.raises(InputError, match="voxel size"):
        prepared({T1CE: Volume(anchor.voxels, replace(OBLIQUE, spacing=(2000.0, 2000.0, 4000.0)))})
    monkeypatch.setattr(stripping, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install \"\.\[raw\]\""):
        prepared({T1CE: anchor})


@needs_shared_data
def test_a_real_head_keeps_its_tumour_and_loses_its_skull():
    pytest.importorskip("deepbet")
    folder = SHARED_DATA / "raw_head"
    files = {T1CE: "t1c", FLAIR: "flair"}
    raw = prepared(
        {index: read_volume(next(folder.glob(f"*/*_{end}.nii.gz"))) for index, end in files.items()}
    )
    t1ce, flair = (volume.voxels for _, volume in raw.given.values())
    reference = sitk.ReadImage(folder / "reference.nii.gz")
    reference = sitk.Resample(reference, raw.grid.image(flair), interpolator=sitk.sitkNearestNeighbor)
    tumour = sitk.GetArrayFromImage(reference) > 0
    assert 1400 < np.count_nonzero(t1ce) / 1000 < 1700
    assert (t1ce[tumour] != 0).mean() > 0.97
    assert np.quantile(flair[tumour], 0.25) > np.median(flair[flair != 0])


def test_the_command_takes_dicom_series_and_puts_the_mask_on_the_t1ce(shared_lab, tmp_path):
    channels, _ = draw_phantom((40, 48, 40), get_edition("2021"), np.random.default_rng(0))
    upright = grid((40, 48, 40), (4.0, 4.0, 4.0))
    cells, clean = [], {}
    for number, (name, voxels) in enumerate(zip(MODALITIES, channels, strict=True), 1):
        moved = replace(
            upright, origin=tuple(np.add(upright.origin, (name != "T1ce") * np.array([number, -6, 4])))
        )
        files = write_series(
            tmp_path / "p1", Volume(np.ascontiguousarray(voxels.T), moved), name, number=number
        )
        clean[name] = upright.image(voxels.T)
        cells.append(f"{name}={files[0]}")
    brain = write_mask(tmp_path / "brain.nii", upright, channels[T1CE].T != 0)

    result = printed(
        "predict",
        shared_lab.model(),
        *cells,
        f"brain_mask={brain}",
        tmp_path / "out",
        "--raw",
        "--preset",
        "fast",
    )

    assert result.exit_code == 0, result.exception
    mask = read_volume(tmp_path / "out" / "p1.nii.gz")
    assert mask.grid.matches(upright)
    Segmenter(shared_lab.model(), preset="fast").segment(clean).save(tmp_path / "clean.nii.gz")
    assert dice(mask.voxels != 0, read_volume(tmp_path / "clean.nii.gz").voxels != 0) > 0.85
    assert "thick slices" in (tmp_path / "out" / "volumes.csv").read_text()
    written = result.output.encode() + b"".join(
        path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file()
    )
    assert (tmp_path / "out" / "p1_preparation.png").is_file()
    assert not re.search(rb"Doe\^|MRN\d{3}|20200102", written)
