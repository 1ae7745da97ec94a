"""Real and constructed pairs, against the output of the official scorers."""

import csv
from collections import defaultdict

import pytest
import surface_distance

from nnunet_gmln.evaluation import scoring
from nnunet_gmln.evaluation.folders import evaluate
from nnunet_gmln.scans.masks import bounding_box
from tests.brats.support import SHARED_DATA, needs_shared_data

METRICS = SHARED_DATA / "metrics"
KEY = ("folder", "reference", "prediction", "protocol", "challenge", "relabel")
EDITIONS_2024 = {
    "GLI": "2024-gli",
    "MET": "2025-met",
    "PED": "2024-ped",
    "SSA": "2024-ssa",
    "MEN": "2023-men",
}


def official_rows():
    rows = defaultdict(dict)
    if METRICS.is_dir():
        for row in csv.DictReader((METRICS / "expected.csv").read_text().splitlines()):
            key, region = tuple(row.pop(column) for column in KEY), row.pop("region")
            rows[key][region] = {metric: float(value) for metric, value in row.items() if value}
    return [pytest.param(*key, regions, id="-".join(key[2:5])) for key, regions in rows.items()]


def hd95_by_the_library(evaluation, region):
    (pair,) = evaluation.pairing.pairs
    true, predicted = evaluation.reference.read(pair.references), evaluation.prediction.read(pair.predictions)
    # The protocol erases small predicted lesions first. The other metrics hold these masks to the official ones.
    masks = [
        scoring._lesions(volume.voxels.T, evaluation.protocol, predicted=volume is predicted)[region].mask
        for volume in (true, predicted)
    ]
    box = bounding_box(masks[0] | masks[1], margin=2)
    distances = surface_distance.compute_surface_distances(
        *(mask[box] for mask in masks), predicted.grid.spacing
    )
    return surface_distance.compute_robust_hausdorff(distances, 95)


@needs_shared_data
@pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")
@pytest.mark.parametrize((*KEY, "regions"), official_rows())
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
