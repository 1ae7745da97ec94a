"""nnU-Net trainers. Any trainer's name, such as `nnUNetTrainerGMLN_100epochs`, can be imported from here."""

import re
from functools import cache

from nnunet_gmln.errors import report_input_errors_plainly
from nnunet_gmln.plans_templates.stock_patches import read_json_as_editors_save_it
from nnunet_gmln.user_modules import load_modules

BUDGETED_PREFIX = "nnUNetTrainerStock_of_"  # and then the name of any trainer that is not ours


def find_trainer(name: str) -> type | None:
    """One of ours, or one in a module that the user has named. The start-up hook asks this."""
    report_input_errors_plainly()
    read_json_as_editors_save_it()
    found = (getattr(module, name, None) for module in load_modules())
    return _ours(name) or next((trainer for trainer in found if isinstance(trainer, type)), None)


def __getattr__(name: str) -> type:
    if (trainer := _ours(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return trainer


def _ours(name: str) -> type | None:
    match = re.fullmatch(r"(nnUNetTrainer\w+?)(?:_([1-9]\d*)epochs?)?", name)
    if match is None or name.startswith("nnUNetTrainer_"):
        return None
    from nnunet_gmln.trainers import named

    if name.startswith(BUDGETED_PREFIX):
        return named.with_a_budget(name, name.removeprefix(BUDGETED_PREFIX))
    base = named.trainer_named(match[1])
    return base if base is None or match[2] is None else _with_epochs(name, base, int(match[2]))


@cache
def _with_epochs(name: str, base: type, epochs: int) -> type:
    return type(name, (base,), {"epochs_in_name": epochs, "__module__": __name__})
