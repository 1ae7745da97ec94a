import json

import numpy as np
import pytest
from scipy import ndimage

from nnunet_gmln.brats.editions import get_edition
from nnunet_gmln.brats.postprocessing import Postprocessing, distinct_outcomes
from nnunet_gmln.brats.record import Record, describe_dataset
from nnunet_gmln.errors import InputError


def record_of(edition):
    return Record.of(describe_dataset(get_edition(edition), 5, skull_stripped=True, patients={}))


def literally(mask, rule, voxel_ml, tumour, enhancing, core):
    mask = mask.copy()
    parts, count = ndimage.label(np.isin(mask, tumour), np.ones((3, 3, 3)))
    sizes = {part: (parts == part).sum() for part in range(1, count + 1)}
    for part, size in sizes.items():
        if size * voxel_ml < rule.min_lesion_ml and size < max(sizes.values()):
            mask[parts == part] = 0
    if (mask == enhancing).sum() * voxel_ml < rule.min_enhancing_ml:
        mask[mask == enhancing] = core
    return mask


@pytest.mark.parametrize(
    ("edition", "labels", "tumour", "enhancing", "core"),
    [("2021", 3, (1, 2, 3), 3, 1), ("2024-gli", 4, (1, 2, 3), 3, 1), ("2024-ped", 4, (1, 2, 3, 4), 1, 2)],
)
def test_matches_the_literal_rule(edition, labels, tumour, enhancing, core):
    random, record = np.random.default_rng(0), record_of(edition)
    rules = [Postprocessing(lesion, trace) for lesion in (0, 0.75, 1, 3, 99) for trace in (0, 2, 6, 99)]
    for density in (0, 0.02, 0.08):
        shape = (7, 8, 9)
        mask = (random.integers(1, labels + 1, shape) * (random.random(shape) < density)).astype(np.uint8).T
        before = mask.copy()
        outcomes = {i: made for made, indices in distinct_outcomes(rules, mask, record, 0.5) for i in indices}
        for index, rule in enumerate(rules):
            expected = literally(mask, rule, 0.5, tumour, enhancing, core)
            np.testing.assert_array_equal(outcomes[index], expected)
            np.testing.assert_array_equal(rule.apply(mask, record, 0.5), expected)
        np.testing.assert_array_equal(mask, before)


def test_survives_json():
    rule = Postprocessing(0.05, 0.5)
    assert Postprocessing.from_json(json.loads(json.dumps(rule.to_json()))) == rule


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"min_lesion_ml": -1}, "volume"),
        ({"min_lesion_ml": "1"}, "volume"),
    ],
)
def test_refuses_a_bad_file(change, message):
    with pytest.raises(InputError, match=message):
        Postprocessing.from_json(Postprocessing().to_json() | change)
