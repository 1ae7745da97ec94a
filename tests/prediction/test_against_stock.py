"""The preset "exact" against nnU-Net's own predictor."""

import shutil
from itertools import combinations

import numpy as np
import pytest
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from typer.testing import CliRunner

from nnunet_gmln.cli.main import app
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.prediction.tiles import Tiling
from tests.brats.support import CASE, voxels_of
from tests.lab import CPU


@pytest.fixture
def images(lab, tmp_path):
    (tmp_path / "images").mkdir()
    for path in lab.images.glob(f"{CASE}_*"):
        shutil.copy(path, tmp_path / "images")
    return tmp_path / "images"


def test_both_commands_give_one_mask_from_two_different_folds(lab, images, tmp_path):
    model, stock, ours = lab.model(), tmp_path / "stock", tmp_path / "ours"
    options = [
        "-d",
        7,
        "-c",
        "3d_fullres",
        "-tr",
        "nnUNetTrainerGMLN",
        "-p",
        "short",
        "-f",
        0,
        1,
        "-device",
        "cpu",
    ]
    lab.run(
        "nnUNetv2_predict", *options, "-i", images, "-o", stock, "--save_probabilities", "-npp", 0, "-nps", 0
    )
    assert (
        CliRunner().invoke(app, ["predict", str(model), str(images), str(ours), "--probabilities"]).exit_code
        == 0
    )

    files = [str(folder / f"{CASE}.npz") for folder in (stock, ours / "nnunet")]
    expected, actual = (np.load(file)["probabilities"] for file in files)
    one_fold = Segmenter(model, folds=[0]).segment(images, probabilities=True).probabilities
    one_fold = one_fold[..., ::-1, ::-1]  # from the files' LPS to the reader's RAS
    error, between_folds = (np.median(np.abs(ours - expected)[expected > 0]) for ours in (actual, one_fold))
    assert error < 5e-4 and 10 * error < between_folds  # stock adds in half precision
    # In a tile's far corners, outside the brain, stock's half-precision sums round small logits to 0.
    brain = voxels_of(images / f"{CASE}_0000.nii.gz") != 0
    expected, actual = (voxels_of(folder / f"{CASE}.nii.gz") for folder in (stock, ours))
    differing = actual != np.where(expected == 3, 4, expected)
    assert expected[brain].any() and differing[brain].sum() <= 0.01 * np.count_nonzero(expected[brain])

    labels = Segmenter(model).model.plans.get_label_manager(lab.dataset_json)
    merge_files(files[::-1], str(tmp_path / "merged"), ".nii.gz", SimpleITKIOWithReorient(), labels)
    assert voxels_of(tmp_path / "merged.nii.gz").shape == expected.shape


def test_a_stock_trainers_model(lab, images):
    model = lab.model("nnUNetTrainerStock")
    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), (0, 1))
    segmenter = Segmenter(model, device="cpu")
    for shape in [(9, 16, 21), (17, 10, 8)]:  # padded, exact and tiled sides
        image = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
        expected = predictor.predict_logits_from_preprocessed_data(image).float()
        # In a tile's corners stock's half-precision weights underflow, and round its logits coarsely.
        assert (segmenter._ensemble.logits(image, image[0] != 0).logits - expected).abs().quantile(
            0.95
        ) < 2e-3 * expected.abs().max()
    assert Segmenter(model, preset="fast").segment(images).mask.shape == (20, 28, 24)


def test_a_batch_that_does_not_fit_is_halved(lab):
    ensemble, image = Segmenter(lab.model(), folds=[0])._ensemble, torch.randn(4, 16, 16, 16)
    expected = ensemble.logits(image, image[0] != 0).logits

    def refuse_large_batches(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    ensemble._networks[0].register_forward_pre_hook(refuse_large_batches)
    assert (ensemble.logits(image, image[0] != 0).logits - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize("seed", range(10))
def test_the_fewest_tiles_cover_the_mask_and_no_fewer_do(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(5, 16, 3).tolist())
    tiling, needed = Tiling(shape, (10, 12, 8)), torch.from_numpy(random.random(shape) < 0.01)
    needed[0, 0, 0] = True

    def covers(boxes):
        covered = torch.zeros_like(tiling.pad(needed))
        for box in boxes:
            covered[box] = True
        return tiling.crop(covered[None])[0][needed].all()

    fewest = tiling.fewest_boxes(needed)
    assert covers(fewest)
    assert not any(map(covers, combinations(tiling.all_boxes(), len(fewest) - 1)))


def test_what_no_tile_covers_is_background(lab):
    image, inside = torch.randn(4, 24, 24, 24), torch.zeros(24, 24, 24, dtype=torch.bool)
    inside[:16, :16, :16] = True
    ensemble = Segmenter(lab.model(), preset="fast")._ensemble
    logits = ensemble.logits(image, inside).logits
    assert (logits[:, ~inside].sigmoid() < 1e-6).all()
    torch.testing.assert_close(
        logits[:, :16, :16, :16], ensemble.logits(image[:, :16, :16, :16], inside[:16, :16, :16]).logits
    )
