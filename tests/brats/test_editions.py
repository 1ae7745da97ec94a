import pytest

from nnunet_gmln.brats.editions import candidate_editions, edition_with_labels
from nnunet_gmln.errors import InputError


@pytest.mark.parametrize(
    ("cases", "values", "expected"),
    [
        (["Brats17_2013_27_1", "BraTS19_CBICA_AAB_1"], {1, 2, 4}, "2019"),
        (["BraTS20_Training_355"], {2}, "2020"),
        (["BraTS-GLI-00005-001"], {1, 2, 3}, "2023-gli"),
        (["BraTS-GLI-00005-100"], {2, 3}, "2024-gli"),
        (["brats_met_00630_001"], {1, 2, 3}, "2023-met"),
        (["BraTS-MET-00630-001"], {2, 3, 4}, "2025-met"),
        (["BraTS2024_SSA-00002-000"], {1, 2, 3}, "2024-ssa"),
        (["BRATS_001"], {1, 2, 3}, "msd"),
    ],
)
def test_names_and_labels_tell_the_edition(cases, values, expected):
    assert edition_with_labels(candidate_editions(cases), values).name == expected


@pytest.mark.parametrize(
    ("cases", "values"),
    [
        (["patient1"], {1, 2, 4}),
        (["BraTS2021_00000", "BraTS-GLI-00000-000"], {1, 2}),
        (["BraTS2021_00000"], {1, 2, 3}),
        (["BraTS-GLI-00000-000"], {1, 2, 4}),
        (["BraTS-MET-00000-000"], {1, 2, 4}),
    ],
)
def test_doubt_asks_for_the_edition(cases, values):
    with pytest.raises(InputError, match="--edition"):
        edition_with_labels(candidate_editions(cases), values)
