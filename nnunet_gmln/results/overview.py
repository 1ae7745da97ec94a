"""A model in words and figures, for whoever is handed it."""

from collections.abc import Iterable
from typing import Any

from nnunet_gmln.brats.record import Record
from nnunet_gmln.plans_templates.networks import FROM_PLANS
from nnunet_gmln.plans_templates.recipe import PLANS_KEY
from nnunet_gmln.results.basis import labels_of
from nnunet_gmln.results.model import Model
from nnunet_gmln.scans.cases import channel_names

_SKULL = {True: "removed", False: "kept", None: "removed or kept"}


def sections(model: Model) -> dict[str, dict[str, str | None]]:
    """None stands for what the model does not record."""
    description, configuration = model.description, model.configuration
    record, provenance = Record.of(description.dataset_json), description.provenance
    recipes = provenance.get("recipes", {})
    recipe: dict[str, Any] = next((recipes[fold] for fold in model.folds if fold in recipes), {})
    settings = recipe.get("settings") or description.plans.get(PLANS_KEY, {}).get("training", {})
    network = model.network_name
    if network == FROM_PLANS:
        network = configuration.network_arch_class_name.rpartition(".")[2]
    written = record.edition_labels if record else {}
    labels = (
        f"{name} {'+'.join(str(written.get(value, value)) for value in values)}"
        for name, values in labels_of(description.dataset_json).items()
        if name not in ("background", "ignore")
    )
    return {
        "Expects": {
            "channels": ", ".join(channel_names(description.dataset_json)),
            "missing channels": "accepted" if model.accepts_missing_channels else "refused",
            "skull": _SKULL[record.skull_stripped] if record else None,
            "resamples to": f"{_sides(configuration.spacing)} mm",
            "patch": _sides(configuration.patch_size),
        },
        "Gives": {
            "labels": ", ".join(labels),
            "BraTS edition": record.edition.name if record else None,
            "post-processing": "none" if description.postprocessing is None else "fitted; use --postprocess",
        },
        "Training": {
            "dataset": description.plans.get("dataset_name"),
            "network": network or "the trainer's own",
            "run": f"{description.trainer}, {description.plans.get('plans_name')}, {description.configuration}",
            "settings": " ".join(f"{key}={value}" for key, value in settings.items()),
            "fine-tuned from": (recipe.get("pretrained") or {}).get("path"),
            "versions": ", ".join(map(" ".join, recipe.get("versions", {}).items())),
            "exported": provenance.get("exported"),
            "fingerprint": model.fingerprint[:16],
        },
    }


def folds_table(model: Model) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each fold."""
    facts = {fold: model.facts(fold) for fold in model.folds}
    regions = list(dict.fromkeys(region for known in facts.values() for region in known.dice))
    epochs = model.description.provenance.get("epochs", {})
    rows = [
        [
            fold,
            *(
                _cell(count, "d")
                for count in (epochs.get(fold), known.training_cases, known.validation_cases)
            ),
            *(_cell(known.dice.get(region), ".3f") for region in regions),
        ]
        for fold, known in facts.items()
    ]
    return ["fold", "epochs", "training cases", "validation cases", *regions], rows


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _sides(sizes: Iterable[float]) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)
