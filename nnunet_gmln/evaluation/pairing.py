"""Pairs reference label files with predictions, by case name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_gmln.brats.editions import editions_named_by
from nnunet_gmln.errors import InputError
from nnunet_gmln.scans import names
from nnunet_gmln.scans.cases import TABLE_HINT, find_labels, is_table, walk

_Files = dict[str, tuple[str, list[Path]]]  # name and files, by case key
_MASK_SUFFIX = re.compile(
    r"(?:^|[-_ .]+)(?:(?:pred|prediction|predicted|mask|seg)(?:[-_ .]+|$))+$", re.IGNORECASE
)


@dataclass(frozen=True)
class Pair:
    """Each side has one file, or several candidates that must turn out to be copies."""

    case: str
    references: Sequence[Path]
    predictions: Sequence[Path]


@dataclass(frozen=True)
class Pairing:
    pairs: Sequence[Pair]
    unpredicted: Sequence[str] = ()
    unreferenced: Sequence[str] = ()


def pair_files(reference: Path, prediction: Path) -> Pairing:
    """Either side is a file, a folder tree or a table of cases. Two files are a pair whatever their names."""
    predictions = _by_case(_masks(prediction, find_labels(prediction)))
    references = _references(reference, predictions)
    for side, found in ((reference, references), (prediction, predictions)):
        if not found:
            raise InputError(f"{side} holds no label map (.nii, .nii.gz, .nrrd or .mha). {TABLE_HINT}")
    if all(side.is_file() and not is_table(side) for side in (reference, prediction)):
        partners = {next(iter(references)): next(iter(predictions))}
    else:
        partners = _match(references, predictions)
    pairs = [Pair(*references[key], predictions[partner][1]) for key, partner in partners.items()]
    if not pairs:
        (reference_name, _), (predicted_name, _) = (min(side.values()) for side in (references, predictions))
        raise InputError(
            f"No prediction in {prediction} is named after a reference case: the references are named like "
            f"{reference_name}, the predictions like {predicted_name}. {TABLE_HINT}"
        )
    paired = set(partners.values())
    return Pairing(
        sorted(pairs, key=lambda pair: pair.case),
        sorted(name for key, (name, _) in references.items() if key not in partners),
        sorted(name for key, (name, _) in predictions.items() if key not in paired),
    )


def _references(root: Path, predicted: Collection[str]) -> _Files:
    """Files named as labels, and of the others those that are evidently further cases and not extras."""
    named = find_labels(root)
    labels, masks = _by_case(named), _by_case(_masks(root, named))
    if not labels or root.is_file():
        return masks
    scanned = {folder for folder, paths in walk(root) if not all(map(_is_mask, paths))}
    label_folders = {paths[0].parent for _, paths in labels.values()}
    further = {
        key: (name, paths)
        for key, (name, paths) in masks.items()
        if paths[0].parent not in scanned
        and not names.given_stem(paths[0]).lower().endswith("mask")
        and (key in predicted or editions_named_by(name) or paths[0].parent in label_folders)
    }
    return further | labels


def _is_mask(path: Path) -> bool:
    role = names.split_role(names.given_stem(path))[1]
    return role in (None, names.LABEL) and path.parent.name not in ("imagesTr", "imagesTs")


def _masks(root: Path, labels: Sequence[tuple[str, Path]]) -> list[tuple[str, Path]]:
    """Every image file that is not named as a scan, with its case. `labels` are those that are named as such."""
    if is_table(root):
        return list(labels)
    cases = {path: name for name, path in labels}
    files = [path for _, paths in walk(root) for path in paths if root.is_file() or _is_mask(path)]
    return [(cases.get(path) or names.split_role(names.given_stem(path))[0], path) for path in files]


def _by_case(files: Iterable[tuple[str, Path]]) -> _Files:
    cases: _Files = {}
    for name, path in files:
        name = _MASK_SUFFIX.sub("", name) or path.parent.name
        cases.setdefault(names.case_key(name), (name, []))[1].append(path)
    return cases


def _match(references: Collection[str], predictions: Collection[str]) -> dict[str, str]:
    """Equal names pair first; then a name pairs with the only one that adds a prefix to it."""
    partners = {key: key for key in references if key in predictions}
    open_references, open_predictions = set(references) - set(partners), set(predictions) - set(partners)
    links = [(key, tail) for key in open_references for tail in _tails(key) if tail in open_predictions]
    links += [(tail, key) for key in open_predictions for tail in _tails(key) if tail in open_references]
    of_reference, of_prediction = defaultdict(list), defaultdict(list)
    for reference, prediction in links:
        of_reference[reference].append(prediction)
        of_prediction[prediction].append(reference)
    for name, options in (*of_reference.items(), *of_prediction.items()):
        if len(options) > 1:
            raise InputError(
                f"{name} could be paired with {' or '.join(sorted(options))}. Name files by their case. "
                f"{TABLE_HINT}"
            )
    return partners | dict(links)


def _tails(key: str) -> list[str]:
    parts = key.split("_")
    return ["_".join(parts[start:]) for start in range(1, len(parts))]
