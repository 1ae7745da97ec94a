import json

import pytest
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from typer.testing import CliRunner

from nnunet_gmln.cli.main import app
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.catalogue import templates
from nnunet_gmln.plans_templates.derive import derive_plans
from nnunet_gmln.plans_templates.plans_file import read_plans, write_plans
from nnunet_gmln.plans_templates.recipe import training_settings


def test_nnunet_builds_every_template_and_no_two_are_alike(lab):
    source, built = read_plans(lab.preprocessed, "nnUNetPlans"), set()
    ours = [name for name, template in templates().items() if template.network in (None, "GMLN", "HMNet")]
    for template in ours:
        configuration = derive_plans(source, template)["configurations"]["3d_fullres"]
        assert configuration["data_identifier"] == "nnUNetPlans_3d_fullres"
        network = get_network_from_plans(*configuration["architecture"].values(), 4, 3, allow_init=False)
        size, kinds = sum(p.numel() for p in network.parameters()), frozenset(map(type, network.modules()))
        built.add((size, kinds, getattr(network.decoder, "skip", None)))
    assert len(built) == len(ours)


def test_the_planners_own_patch_gives_the_planners_network(lab):
    source = read_plans(lab.preprocessed, "nnUNetPlans")
    planned = source["configurations"]["3d_fullres"]
    smaller = derive_plans(source, "unet", patch_size=(64, 16, 64))
    assert (
        derive_plans(smaller, "unet", patch_size=planned["patch_size"])["configurations"]["3d_fullres"]
        == planned
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"epoch": 3}}, "Unknown setting 'epoch'"),
        ({"settings": {"epochs": 0}}, "epochs cannot be 0"),
        ({"settings": {"learning_rate": "nan"}}, "learning_rate"),
        ({"settings": {"block": "sparse"}}, "block cannot be"),
        ({"settings": {"blocks_per_stage": 0}}, "at least 1"),
        ({"settings": {"widths": [32, 64, 128, 250]}}, "multiples of 16"),
        ({"name": "a__b"}, "cannot name plans"),
        ({"name": "../x"}, "cannot name plans"),
        ({"patch_size": (0, 8, 8)}, "between 1 and"),
    ],
)
def test_refusals(lab, options, message):
    with pytest.raises(InputError, match=message):
        derive_plans(read_plans(lab.preprocessed, "nnUNetPlans"), "hmnet", **options)


def test_a_key_mistyped_by_hand_is_refused(lab):
    plans = lab.plans()
    plans["nnunet_gmln"]["training"]["lr"] = 0.1
    with pytest.raises(InputError, match="'lr'"):
        training_settings(plans)


def test_the_command_writes_and_protects_plans(lab):
    arguments = ["plans", "7", "hmnet", "--name", "cli", "--set", "skip=false", "--set", "learning_rate=1e-3"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    written = json.loads((lab.preprocessed / "cli.json").read_text())
    assert training_settings(written) == {"learning_rate": 1e-3}
    assert written["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"] == {"skip": False}
    with pytest.raises(InputError, match="--overwrite"):
        write_plans(lab.preprocessed, lab.plans(name="cli"))
    with pytest.raises(InputError, match="did not write"):
        write_plans(lab.preprocessed, lab.plans(name="nnUNetPlans"), overwrite=True)
