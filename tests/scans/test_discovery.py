"""Layouts as people have them. Only names matter here, so each file holds just its own path."""

import json
import os
import random

import pytest

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.cases import find_cases, find_labels, unused_files
from nnunet_gmln.scans.names import MODALITIES, case_key, safe_name
from nnunet_gmln.scans.patients import patient_of

PLAIN = "t1 t1ce t2 flair seg"
ROLES = (*MODALITIES, "label")


def case(name, pattern, endings=PLAIN, *, patient=None, label=None):
    """`endings` stand for T1, T1ce, T2, FLAIR and the label; "-" leaves one out."""
    files = {
        role: pattern.format(ending.replace("~", " "))
        for role, ending in zip(ROLES, endings.split(), strict=False)
        if ending != "-"
    }
    return name, patient or name, files | ({"label": label} if label else {})


def others(pattern, endings):
    return [pattern.format(ending) for ending in endings.split()]


def write(root, paths):
    for path in paths:
        file = root / (path if path.endswith(".mha") else f"{path}.nii.gz")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(path)


def files_of(found):
    files = {role: [source.path for source in sources] for role, sources in found.channels.items()}
    files |= {"label": found.labels} if found.labels else {}
    return {role: " | ".join(path.read_text() for path in paths) for role, paths in files.items()}


SCANS = "t1 t1ce t2 flair"
VSD = "MR_T1.1 MR_T1c.2 MR_T2.3 MR_Flair.4"
LAYOUTS = {
    "BIDS with derivatives": (
        [
            case(
                f"sub-01_{session}",
                f"sub-01/{session}/anat/sub-01_{session}_{{}}",
                "acq-mprage_T1w ce-gad_run-1_T1w T2w acq-3d_FLAIR",
                patient="sub-01",
                label=f"derivatives/raters/sub-01/{session}/anat/sub-01_{session}_desc-tumor_mask",
            )
            for session in ("ses-01", "ses-postop")
        ],
        others("derivatives/prep/sub-01/ses-01/anat/sub-01_ses-01_{}", "desc-brain_mask space-MNI_T1w"),
    ),
    "BIDS without sessions": ([case("sub-A", "sub-A/anat/sub-A_{}", "T1w ce-gd_T1w T2w FLAIR")], []),
    "versions and other sequences": (
        [
            case(name, f"{name}_nifti/{name}_{{}}", "T1 T1c T2 FLAIR tumor_segmentation", patient="U-0433")
            for name in ("U-0433", "U-0433_FU007d")
        ],
        others("U-0433_nifti/U-0433_{}", "T1_bias T1c_bias T2_bias FLAIR_bias ADC brain_segmentation"),
    ),
    "labels in folders of their own": (
        [
            case(
                "P-002_11", "images/P-002_11/P-002_11_{}", SCANS, patient="P-002", label="segm/P-002_11_segm"
            ),
            case(
                "P-002_21",
                "images/P-002_21/P-002_21_{}",
                SCANS,
                patient="P-002",
                label="auto/P-002_21_auto_segm",
            ),
        ],
        ["auto/P-002_11_auto_segm", *others("images_unstripped/P-002_11/P-002_11_{}_unstripped", SCANS)],
    ),
    "corrected labels": (
        [case("A1", "all/A1/A1_{}", SCANS, label="Release2-corrected-labels/A1_seg")],
        ["all/A1/A1_seg"],
    ),
    "two visits in a folder": (
        [case(f"101_time{n}", f"101/101_time{n}_{{}}", patient="101") for n in (1, 2)],
        others("101/101_{}", "time1_t1ce-t1 flair_subtraction t1ce_subtraction_seg"),
    ),
    "weeks, and a tool's output below": (
        [
            case(f"Pat-1_{w}", f"Pat-1/{w}/{{}}", "T1 CT1 T2 FLAIR", patient="Pat-1")
            for w in ("week-000-1", "week-044")
        ],
        ["Pat-1/week-044/brain_mask"],
    ),
    "numbered visits": (
        [
            case(f"R-0001_{n}", f"R-0001/{n}/R-0001_{n}_{{}}", f"{SCANS} segmentations", patient="R-0001")
            for n in "01"
        ],
        [],
    ),
    "lettered visits": (
        [case(f"100101{n}", f"100101{n}_{{}}", "T1pre T1post T2 FLAIR seg", patient="100101") for n in "AB"],
        ["100101A_subtraction", "100101A_BraTS-seg"],
    ),
    "time points": (
        [
            case(
                "ID_03_Timepoint_1",
                "ID_03/Timepoint_1/ID_03_Timepoint_1_{}",
                "brain_t1n brain_t1c brain_t2w brain_t2f tumorMask",
                patient="ID_03",
            )
        ],
        [],
    ),
    "before and after contrast": (
        [case("Mets_005", "Mets_005/{}", "t1_pre t1_gd t2 flair_post seg")],
        ["Mets_005/bravo"],
    ),
    "before and after surgery, behind the role": (
        [case(f"p1_{when}", f"p1_{{}}_{when}", patient="p1") for when in ("pre", "post")],
        [],
    ),
    "before and after surgery, before the role": (
        [case(f"p1_{when}", f"p1/p1_{when}_{{}}", patient="p1") for when in ("pre", "post")],
        [],
    ),
    "a follow-up behind the role": (
        [case("p1", "p1_{}"), case("p1_followup", "p1_{}_followup", patient="p1")],
        [],
    ),
    "dated folders": (
        [case(f"p1_{day}", f"p1/{day}/nifti/{{}}", patient="p1") for day in ("2021-03-04", "20220506")],
        [],
    ),
    "visits above patients": (
        [
            case(f"{p}_{v}", f"{v}/{p}/{{}}", patient=p)
            for v in ("baseline", "follow-up")
            for p in ("ann", "bob")
        ],
        [],
    ),
    "one name in each visit's folder": (
        [case(f"p1_{v}", f"p1/{v}/p1_{{}}", patient="p1") for v in ("preop", "postop")],
        [],
    ),
    "visits under any name": (
        [
            case(f"{p}_{v}", f"{p}/{v}/{{}}", patient=p)
            for p, v in (("p1", "first"), ("p1", "late"), ("p2", "first"))
        ],
        [],
    ),
    "sites that number alike": (
        [
            case(f"{s}_{n}", f"{s}/{n}/{n}_{{}}")
            for s, n in (("bern", "001"), ("bern", "002"), ("oslo", "001"))
        ],
        [],
    ),
    "sites with parallel label trees": (
        [
            case(f"{s}_001", f"images/{s}/001/{{}}", SCANS, label=f"labels/{s}/001/seg")
            for s in ("bern", "oslo")
        ],
        [],
    ),
    "two people, each incomplete": (
        [case("a", "a/mri/{}", "t1 t1ce t2"), case("b", "b/mri/{}", "- - - flair")],
        [],
    ),
    "two people, one with only a label": (
        [case("a_001", "a/001/{}", SCANS), case("b_001", "b/001/{}", "- - - - seg")],
        [],
    ),
    "two people under one prefix": (
        [case("a", "a/x_{}", "t1 t1ce t2"), case("b", "b/x_{}", "- - - flair")],
        [],
    ),
    "two people behind the role": (
        [case("ann", "{}_ann", "t1 t1ce t2"), case("bob", "{}_bob", "- - - flair")],
        [],
    ),
    "the role first": ([case(name, f"{{}}_{name}") for name in ("0001", "0002")], []),
    "a folder for each role": (
        [case(name, f"{{}}/{name}", "T1 T1_post T2 FLAIR labels") for name in ("p1", "p2")],
        [],
    ),
    "a folder for each role in each case": ([case(n, f"{n}/{{}}/image") for n in ("p1", "p2")], []),
    "folders for roles under other names": (
        [case("p1", "{}", "one/p1_t1 two/p1_t1ce three/p1_t2 four/p1_flair rater/p1_seg")],
        [],
    ),
    "the scanner's names": (
        [
            case(
                "p1",
                "p1/{}",
                "t1_mprage_sag_p2_5 AX~T1~SE~+C_12 t2_tse_tra_512_7 t2_tirm_tra_dark-fluid_8 tumour_roi",
            )
        ],
        others("p1/{}", "localizer_1 t2_star_9 ep2d_diff_3"),
    ),
    "a pipeline's steps": (
        [case("c1", "c1/{}_to_SRI_brain", "T1 T1CE T2 FL")],
        [*others("c1/{}_to_SRI", "T1 T1CE T2 FL"), "c1/brainMask_SRI"],
    ),
    "a pipeline's folders": (
        [case(n, f"{n}/skull_stripped/{{}}", SCANS, label=f"{n}/manual_seg") for n in ("c1", "c2")],
        [*others("c1/raw/{}", SCANS), *others("c2/raw/{}", SCANS), "c1/auto_seg", "c2/seg_pred"],
    ),
    "registered to one channel": ([case("c1", "c1/{}", "t1_to_t1c t1c t2_to_t1c flair_in_t1c_space")], []),
    "a suffix on every scan": (
        [case("W1_1996.10.25", "W1/W1_1996.10.25_{}_LPS_rSRI", SCANS, patient="W1")],
        [],
    ),
    "an archive's names": (
        [
            case(
                f"{g}_0001",
                f"{g}/0001/VSD.Brain.XX.O.{{}}.mha",
                VSD,
                label=f"{g}/0001/VSD.Brain_3more.XX.XX.OT.5.mha",
            )
            for g in ("HG", "LG")
        ],
        [],
    ),
    "only the folder has the case's name": (
        [
            case(
                "BraTS2021_00000",
                "BraTS2021_00000/00000057_{}",
                "brain_t1 brain_t1ce brain_t2 brain_flair final_seg",
            )
        ],
        [],
    ),
    "series numbers first": (
        [case("p1", "p1/{}", "5_t1_mprage 9_t1_mprage_post 6_t2_tse 7_t2_flair tumor")],
        [],
    ),
    "masks in a folder of labels": ([case("p1", "images/p1_{}", SCANS, label="ground_truth/p1_mask")], []),
    "second downloads": ([case("p1", "p1_{}")], [f"p1_{role} (1)" for role in PLAIN.split()]),
    "a visit before a bare role": (
        [case(f"p1_{v}", f"p1/{v}_{{}}", patient="p1") for v in ("pre", "post")],
        [],
    ),
    "numbered scans of named people": (
        [case(f"{p}_scan{n}", f"{p}/scan{n}/{{}}", patient=p) for p in ("ann", "bob") for n in "12"],
        [],
    ),
    "a tool's copy within a case": (
        [case("p1", "p1/{}"), case("toolbox", "p1/toolbox/{}", patient="p1")],
        [],
    ),
    "names that hold a role": (
        [case(name, f"{name}_{{}}") for name in ("T2_cohort_01", "GT_7", "FL_3", "pat_c")],
        [],
    ),
    "time points called T1 and T2": (
        [case(f"p1_{t}", f"p1/{t}/{{}}", patient="p1") for t in ("T1", "T2")],
        [],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout, tmp_path):
    expected, extras = LAYOUTS[layout]
    write(
        root := tmp_path / "scans", [*extras, *(path for _, _, files in expected for path in files.values())]
    )

    cases = find_cases(root)

    assert [(found.name, found.patient, files_of(found)) for found in cases] == sorted(expected)
    assert sorted(path.read_text() for path in unused_files(root, cases)) == sorted(extras)
    assert [(name, path.read_text()) for name, path in find_labels(root)] == sorted(
        (name, files["label"]) for name, _, files in expected if "label" in files
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_trees_mix_no_people_and_lose_no_file(seed, tmp_path):
    generator = random.Random(seed)
    below = generator.choice(["", "mri/", "anat/nifti/", "study/", "preop/", "001/", "raw/"])
    file = generator.choice(["{}", "scan_{}", "x_{}", "{}_bet", "{0}/{0}", "{}/image"])
    people = generator.sample(["a", "A_", "b", "7", "é", "x/a", "y/a", "x/7", "p1", "p1/p1"], 5)
    owners = {
        f"{person}/{below}{file.format(role)}": person
        for person in people
        for role in generator.sample(PLAIN.split()[:4], generator.randint(1, 4))
    }
    write(tmp_path, owners)

    cases = find_cases(tmp_path)

    assert sorted({owners[path.read_text()] for path in found.files}.pop() for found in cases) == sorted(
        people
    )
    assert all(len({owners[path.read_text()] for path in found.files}) == 1 for found in cases)
    assert sum(len(found.files) for found in cases) == len(owners)
    assert len({case_key(found.name) for found in cases}) == len(people)


@pytest.mark.parametrize(
    ("paths", "role"),
    [
        (["sub-1_run-1_T1w", "sub-1_run-2_T1w"], "T1"),
        (["p/t1_mprage", "p/t1_tse", "p/t2_tse"], "T1"),
        (["p1_t1", "ann/p1_seg", "bob/p1_seg"], "label"),
    ],
)
def test_equal_candidates_are_not_chosen_from(paths, role, tmp_path):
    write(tmp_path, paths)
    (found,) = find_cases(tmp_path)
    assert files_of(found)[role].count("|") == 1


def test_another_visits_label_is_not_adopted(tmp_path):
    write(tmp_path, [*others("p1/p1_{}", SCANS), "p1/p1_postop_seg"])
    assert [(found.name, len(found.labels)) for found in find_cases(tmp_path)] == [
        ("p1", 0),
        ("p1_postop", 1),
    ]


def test_a_single_channel_takes_no_other_sequence_for_its_own(tmp_path):
    write(tmp_path, ["a/a_t1c", "a/a_adc", "a/a_flair_bet", "b/b1", "b/b2", "b/b2_mask"])
    found = {each.name: files_of(each)["T1ce"] for each in find_cases(tmp_path, ["T1c"])}
    assert found == {"a": "a/a_t1c", "b1": "b/b1", "b2": "b/b2"}


def test_links_that_lead_nowhere_are_cases_with_a_problem(tmp_path):
    write(tmp_path, others("p1/{}", SCANS))
    for name, target in {"p2": "gone", "p3": "p3", "latest": "p1", "notes.txt": "gone"}.items():
        os.symlink(target, tmp_path / name)
    cases = find_cases(tmp_path)
    assert {found.name: "leads nowhere" in "".join(found.problems) for found in cases} == {
        "p1": False,
        "p2": True,
        "p3": True,
    }
    assert unused_files(tmp_path, cases) == [tmp_path / "latest"]


def test_archives_are_named_as_the_cause(tmp_path):
    (tmp_path / "training.tar").touch()
    with pytest.raises(InputError, match=r"not unpacked: training\.tar"):
        find_cases(tmp_path)


@pytest.mark.parametrize(
    ("declared", "first"),
    [
        (["FLAIR", "T1", "T1c", "T2"], "FLAIR"),
        (["T1", "with gadolinium", "T2", "FLAIR"], "T1"),
        (["FLAIR", "T1", "with gadolinium", "T2"], None),
    ],
)
def test_numbers_never_go_against_their_dataset_json(declared, first, tmp_path):
    write(tmp_path, [f"imagesTs/p_{number:04}" for number in range(4)])
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate(declared))}))
    (found,) = find_cases(tmp_path)
    if first:
        assert (files_of(found)[first], len(found.channels), found.problems) == ("imagesTs/p_0000", 4, [])
    else:
        assert not found.channels
        assert "cannot be matched" in found.problems[0]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("UPENN-GBM-00045_11", "UPENN-GBM-00045_21", True),
        ("p1_11", "p1_21", True),
        ("smith_time1", "smith_time2", True),
        ("PDGM-0433", "PDGM-0433_FU007d", True),
        ("BraTS-MEN-RT-0002-1", "BraTS-MEN-RT-0002-2", True),
        ("TCGA-02-0006_1996.08.23", "TCGA-02-0006_1997.01.02", True),
        ("p7_preop", "P7-post-op", True),
        ("case_11", "case_21", False),
        ("study2021_01", "study2021_02", False),
        ("TCGA-02-0006", "TCGA-02-0009", False),
        ("brain_scan_1", "brain_scan_2", False),
        ("BraTS-GoAT-00001", "BraTS-GoAT-00002", False),
    ],
)
def test_visits(first, second, same):
    assert (patient_of(first) == patient_of(second)) is same


@pytest.mark.parametrize("name", ["..", ".hidden", "a/b", "a\\b", "a\nb", "nul", "é" * 300, "a:b", "x."])
def test_safe_names_make_one_visible_file(name, tmp_path):
    (tmp_path / f"{safe_name(name)}_0000.nii.gz").touch()
    (path,) = tmp_path.iterdir()
    assert safe_name(name) != name
    assert not path.name.startswith(".")
