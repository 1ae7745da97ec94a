"""Real and generated pairs, against the output of the official scorers.

official_values.csv is from BraTS-2023-Metrics at 43c9052 (for `legacy` with the older penalty), BraTS-2024-Metrics at
f1131e3, and BraTS-evaluation 0.0.10 with panoptica 2.1.7 (`brats-parse-metrics mets --vol_threshold 27
--overlap_threshold 0.2`, or `seg`).
It leaves out the 2024 scorer's whole-region HD95 where that is of numbered lesions.
"""

import csv
import math
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import surface_distance

from nnunet_gmln.evaluation import scoring
from nnunet_gmln.evaluation.folders import evaluate
from nnunet_gmln.evaluation.metrics import metrics_of
from nnunet_gmln.scans.masks import bounding_box
from tests.brats.support import SHARED_DATA, needs_shared_data, save
from tests.evaluation import generated

METRICS = SHARED_DATA / "metrics"
KEY = ("folder", "reference", "prediction", "protocol", "challenge", "relabel")
EDITIONS_2024 = {
    "GLI": "2024-gli",
    "MET": "2025-met",
    "PED": "2024-ped",
    "SSA": "2024-ssa",
    "MEN": "2023-men",
}


generated_pairs = cache(generated.pairs)


def official_rows(path, columns, named_by):
    rows = defaultdict(dict)
    for row in csv.DictReader(path.read_text().splitlines() if path.is_file() else ()):
        key, region = tuple(row.pop(column) for column in columns), row.pop("region")
        rows[key][region] = {metric: float(value) for metric, value in row.items() if value}
    return [pytest.param(*key, regions, id="-".join(key[named_by])) for key, regions in rows.items()]


def files_of(pair, folder):
    if pair in generated_pairs():
        *masks, spacing = generated_pairs()[pair]
        return [
            save(folder / f"{index}.nii", mask, np.diag([*spacing, 1])) for index, mask in enumerate(masks)
        ]
    if not METRICS.is_dir():
        pytest.skip("needs the real pairs")
    source, name = pair.split("/")
    rows = csv.DictReader((METRICS / "expected.csv").read_text().splitlines())
    row = next(row for row in rows if row["prediction"] == f"{name}.nii.gz")
    return [METRICS / source / side / row[side] for side in ("reference", "prediction")]


@pytest.mark.parametrize(
    ("pair", "protocol", "edition", "regions"),
    official_rows(Path(__file__).with_name("official_values.csv"), ("pair", "protocol", "edition"), slice(3)),
)
def test_stored_official_values(tmp_path, pair, protocol, edition, regions):
    evaluation = evaluate(
        *files_of(pair, tmp_path), edition=edition, prediction_edition=edition, protocol=protocol
    )
    (scores,) = evaluation.scores.values()
    assert set(scores) == set(regions)
    for region, expected in regions.items():
        assert set(metrics_of(evaluation.protocol)) <= set(scores[region])
        if expected.get("lesion_hd95") == math.inf:  # which no mean can hold
            expected["lesion_hd95"] = 373
        found = {metric: scores[region][metric] for metric in expected}
        assert found == pytest.approx(expected, abs=1e-6, rel=0, nan_ok=True)


def hd95_by_the_library(evaluation, region):
    (pair,) = evaluation.pairing.pairs
    read = evaluation.rules.masks(pair.predictions, evaluation.rules.reference.read(pair.references))
    # The protocol erases small predicted lesions first. The other metrics hold these masks to the official ones.
    masks = [
        scoring.lesions_of(read.true, evaluation.protocol)[region].mask,
        scoring.lesions_of(read.predicted, evaluation.protocol, math.prod(read.spacing))[region].mask,
    ]
    box = bounding_box(masks[0] | masks[1], margin=2)
    distances = surface_distance.compute_surface_distances(*(mask[box] for mask in masks), read.spacing)
    return surface_distance.compute_robust_hausdorff(distances, 95)


@needs_shared_data
@pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")
@pytest.mark.parametrize((*KEY, "regions"), official_rows(METRICS / "expected.csv", KEY, slice(2, 5)))
def test_official_values(folder, reference, prediction, protocol, challenge, relabel, regions):
    evaluation = evaluate(
        METRICS / folder / "reference" / reference,
        METRICS / folder / "prediction" / prediction,
        edition=EDITIONS_2024[challenge] if protocol == "brats2024" else f"2023-{challenge}",
        protocol=protocol,
        relabel=dict(map(int, pair.split(">")) for pair in relabel.split()),
    )
    (scores,) = evaluation.scores.values()
    assert set(scores) == set(regions)
    for region, expected in regions.items():
        compared = dict(expected)
        if evaluation.protocol.groups_predictions and abs(scores[region]["hd95"] - expected["hd95"]) > 1e-6:
            # The official whole-region HD95 is wrong once lesions are numbered, so the library decides.
            assert sum(expected.get(count, 0) for count in ("tp", "fp", "fn")) > 0
            compared["hd95"] = hd95_by_the_library(evaluation, region)
        assert {metric: scores[region][metric] for metric in compared} == pytest.approx(
            compared, abs=1e-6, rel=0
        )
