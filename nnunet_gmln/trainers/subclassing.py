"""Lets other trainers combine with ours as they do with stock's."""

from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

_PACKAGE = "nnunet_gmln."


class TrainerType(type):
    def mro(cls) -> list[type]:
        """Variants of stock's trainer come before our classes, in whichever order the bases were written.

        They expect stock's trainer behind them, and ours stands in for it.
        """
        own, *order = super().mro()
        first = next((index for index, base in enumerate(order) if base.__module__.startswith(_PACKAGE)), 0)
        variants = [base for base in order[first:] if _is_variant(base) and not isinstance(base, TrainerType)]
        return [own, *order[:first], *variants, *(base for base in order[first:] if base not in variants)]

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        trainer = super().__call__(*arguments, **options)
        trainer.after_construction()
        return trainer


def _is_variant(base: type) -> bool:
    return issubclass(base, nnUNetTrainer) and base is not nnUNetTrainer


def overrides(trainer: type) -> list[str]:
    """The methods of nnU-Net's trainer, and of ours, that another class replaces."""
    ours = [base for base in trainer.__mro__ if base is nnUNetTrainer or base.__module__.startswith(_PACKAGE)]
    known = {name for base in ours for name in vars(base) if not name.startswith("__")}
    others = (base for base in trainer.__mro__[: trainer.__mro__.index(nnUNetTrainer)] if base not in ours)
    return sorted(
        {name for base in others for name in known & vars(base).keys() if callable(getattr(base, name))}
    )
