"""How predictions are read and scored against their references. `evaluate` and `compare` share this."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from nnunet_gmln.brats.editions import ASK_FOR_EDITION, Edition, get_edition
from nnunet_gmln.brats.labels import on_grid
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation import permutation
from nnunet_gmln.evaluation.conventions import Convention
from nnunet_gmln.evaluation.pairing import Pair
from nnunet_gmln.evaluation.permutation import Confusion
from nnunet_gmln.evaluation.protocols import Protocol, get_protocol, plain_protocol
from nnunet_gmln.evaluation.reading import (
    IGNORED,
    Side,
    declared_convention,
    find_edition,
    noted_convention,
    sidecar_of,
    sidecar_spacing,
)
from nnunet_gmln.evaluation.scoring import Scores, score
from nnunet_gmln.scans.checking import CaseError, as_case_error
from nnunet_gmln.scans.volumes import Volume


@dataclass(frozen=True)
class Options:
    """What the user says about the labels. docs/evaluation.md explains each."""

    edition: str | None = None
    protocol: str | None = None
    prediction_edition: str | None = None
    dataset_json: Path | None = None
    relabel: Mapping[int, int] = field(default_factory=dict)
    trust_voxel_order: bool = False


@dataclass(frozen=True)
class Masks:
    """A case's two label maps in the scored values, with NIfTI's axis order, in which lesions are numbered."""

    true: np.ndarray
    predicted: np.ndarray
    spacing: tuple[float, ...]
    noted: str | None  # the edition that the prediction's header names


@dataclass(frozen=True)
class Rules:
    protocol: Protocol
    edition: Edition | None
    reference: Side
    prediction: Side
    options: Options
    is_declared: tuple[bool, bool]  # whether a file or an option says what each side's labels mean

    @classmethod
    def of(cls, pairs: Sequence[Pair], options: Options) -> Self:
        described, relabel = options.dataset_json, options.relabel
        shared = Convention.of_dataset(Path(described)) if described else None
        if described and not (shared and shared.regions):
            raise InputError(
                f"{described} is not an nnU-Net dataset.json: it declares no background, or nothing else."
            )
        references = [pair.references[0] for pair in pairs]
        of_references = shared or declared_convention(references)
        if not options.edition:
            of_references = of_references or noted_convention(references[0])
        elif of_references and not of_references.tissues:
            of_references = None
        of_predictions = None
        if not options.prediction_edition:
            of_predictions = shared or declared_convention([pair.predictions[0] for pair in pairs])
        if options.edition:
            edition: Edition | None = get_edition(options.edition)
        else:
            edition = find_edition(pairs, of_references, of_predictions, relabel)
        if options.prediction_edition:
            of_predictions = Convention.of_edition(get_edition(options.prediction_edition))
        if edition:
            protocol, default = get_protocol(edition, options.protocol), Convention.of_edition(edition)
        else:
            protocol, default = _plain_labels(of_references, of_predictions, options.protocol)
        reference = Side("reference", of_references or default, edition, relabel, follows_notes=not relabel)
        prediction = Side(
            "prediction",
            of_predictions or default,
            edition,
            {} if of_predictions and not shared else relabel,
            follows_notes=not options.prediction_edition,
        )
        declared = of_references is not None, of_predictions is not None
        return cls(protocol, edition, reference, prediction, options, declared)

    def place(self, files: Sequence[Path], reference: Volume) -> Volume:
        """The prediction in the reference's storage order. The official scorers take the prediction's spacing."""
        found, sidecar = self.prediction.read(files), sidecar_of(files[0])
        trusted = self.options.trust_voxel_order or sidecar is not None
        voxels = on_grid(found, reference.grid, str(files[0]), "the reference", trust_voxel_order=trusted)
        spacing = (found if found.grid.direction == reference.grid.direction else reference).grid.spacing
        grid = replace(reference.grid, spacing=sidecar_spacing(sidecar) if sidecar else spacing)
        return Volume(voxels, grid, edition=found.edition)

    def masks(self, files: Sequence[Path], reference: Volume) -> Masks:
        prediction = self.place(files, reference)
        true, predicted = reference.voxels, prediction.voxels
        if self.reference.convention.ignore is not None:
            true, predicted = (np.where(true == IGNORED, 0, labels) for labels in (true, predicted))
        return Masks(true.T, predicted.T, prediction.grid.spacing, prediction.edition)

    def score(self, masks: Masks) -> Scores:
        return score(masks.true, masks.predicted, masks.spacing, self.protocol)

    def confusion(self, masks: Masks) -> Confusion:
        """What `check_labels` needs of a case. Empty if nothing is left to doubt."""
        is_sure = self.is_declared[0] and (self.is_declared[1] or masks.noted)
        if is_sure or self.options.prediction_edition or not self.edition:
            return Counter()
        return permutation.confusion(masks.true.T, masks.predicted.T)

    def check_labels(self, cases: Sequence[tuple[Confusion, str | None]]) -> None:
        """Raises if the masks suggest that a side was misread. Each case comes with `Masks.noted`."""
        if not self.edition:
            return
        everything = sum((voxels for voxels, _ in cases), Confusion())
        permutation.check_not_permuted(everything)
        if not self.is_declared[1]:
            unnoted = sum((voxels for voxels, noted in cases if not noted), Confusion())
            permutation.check_predicted_cavity(unnoted, self.edition)
        if not (self.is_declared[0] or self.options.edition):
            permutation.check_reference_cavity(everything, self.edition)


@contextmanager
def blamed_on(case: str) -> Iterator[None]:
    """Makes whatever keeps a case from being scored an error of that case alone."""
    try:
        yield
    except MemoryError:
        raise CaseError(case, ["there is not enough memory to score it; fewer --workers need less"]) from None
    except Exception as error:
        raise as_case_error(case, error) from None


def _plain_labels(
    reference: Convention | None, prediction: Convention | None, protocol: str | None
) -> tuple[Protocol, Convention]:
    declared = reference or prediction
    if declared is None or declared.regions is None:
        raise InputError(f"The labels' meaning is unknown. {ASK_FOR_EDITION}")
    if declared.tissues and not reference:
        raise InputError(
            f"The predictions have BraTS labels, but the references' edition is unknown. {ASK_FOR_EDITION}"
        )
    if prediction and prediction.regions != declared.regions:
        raise InputError(f"{declared.source} and {prediction.source} declare different labels.")
    if protocol not in (None, "legacy"):
        raise InputError(f"The protocol {protocol} needs BraTS labels. {ASK_FOR_EDITION}")
    return plain_protocol(declared.regions), declared
