import random

import pytest
from sklearn.model_selection import KFold

from nnunet_gmln.brats.splits import split_by_patient, split_like_nnunet
from nnunet_gmln.scans.patients import patient_of


@pytest.mark.parametrize("seed", range(10))
def test_folds_partition_the_cases_by_patient(seed):
    generator = random.Random(seed)
    count = generator.randint(5, 60)
    patients = {f"{one}-{scan}": str(one) for one in range(count) for scan in range(generator.randint(1, 3))}
    folds = split_by_patient(patients)
    assert sorted(case for fold in folds for case in fold["val"]) == sorted(patients)
    for fold in folds:
        assert sorted(fold["train"] + fold["val"]) == sorted(patients)
        assert not {patients[case] for case in fold["train"]} & {patients[case] for case in fold["val"]}
        assert 0 < len(fold["val"]) <= len(patients) / 5 + 3
    assert folds == split_by_patient(dict(reversed(patients.items())))


def test_no_folds_under_five_patients():
    assert split_by_patient({str(case): str(case % 4) for case in range(9)}) == []


def test_nnunets_split_is_its_seeded_k_fold():
    cases = [f"case{index:02}" for index in range(12)]
    expected = [[cases[i] for i in val] for _, val in KFold(5, shuffle=True, random_state=12345).split(cases)]
    assert [fold["val"] for fold in split_like_nnunet(cases[::-1])] == expected


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("BraTS-GLI-00002-000", "BraTS-GLI-00002-001", True),
        ("BraTS-GLI-00002-000", "BraTS-MET-00002-000", False),
        ("Brats17_TCIA_370_1", "Brats18_TCIA02_370_1", True),
        ("Brats18_2013_2_1", "Brats18_2013_3_1", False),
        ("BraTS20_Training_001", "BraTS20_Training_002", False),
        ("BRATS_001", "BRATS_002", False),
    ],
)
def test_patients(first, second, same):
    assert (patient_of(first) == patient_of(second)) is same
