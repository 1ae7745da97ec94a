"""Real and constructed pairs, against the output of the official scorers."""

import csv
from collections import defaultdict

import pytest

from nnunet_gmln.evaluation.folders import evaluate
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


@needs_shared_data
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
        # The official whole-region HD95 is wrong once lesions are numbered; test_scoring.py covers ours.
        lesions = sum(expected.get(count, 0) for count in ("tp", "fp", "fn"))
        defective = evaluation.protocol.groups_predictions and lesions > 0
        compared = {metric: value for metric, value in expected.items() if metric != "hd95" or not defective}
        assert {metric: scores[region][metric] for metric in compared} == pytest.approx(
            compared, abs=1e-6, rel=0
        )
