"""nnU-Net's own search for a trainer, with ours among those it finds."""

from nnunet_gmln import register
from nnunet_gmln.errors import InputError


def find_trainer(name: str, if_missing: str) -> type:
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    register()
    try:
        return recursive_find_trainer_class_by_name(name)
    except (RuntimeError, AssertionError, TypeError):
        raise InputError(if_missing) from None
