"""An output folder that a rerun can trust: each mask has a receipt of what made it."""

import pickle
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic, csv_text, read_json, write_json, write_text
from nnunet_gmln.prediction.intake import Admitted
from nnunet_gmln.prediction.receipts import MaskState, Receipt, inputs_of, roles_of, sha256_of
from nnunet_gmln.prediction.segmentation import Segmentation
from nnunet_gmln.prediction.segmenter import Segmenter
from nnunet_gmln.scans.cases import Case
from nnunet_gmln.scans.checking import ON_TRUST, CaseError
from nnunet_gmln.scans.patients import patient_of

VOLUMES_FILE = "volumes.csv"

_RECEIPTS = ".receipts"
_FOR_NNUNET = "nnunet"
_EDITED = "the mask was edited after it was predicted"
_ELSEWHERE = "choose another folder, or pass --overwrite"


class OutputFolder:
    def __init__(
        self,
        folder: Path,
        segmenter: Segmenter,
        *,
        probabilities: bool,
        overlays: bool,
        overwrite: bool,
        roles_from_names: bool,
    ) -> None:
        self.folder, self.probabilities = folder, probabilities
        self._segmenter, self._overlays, self._overwrite = segmenter, overlays, overwrite
        self._roles_from_names = roles_from_names
        # nnU-Net's tools take the masks beside a dataset.json to hold its label values.
        self.for_nnunet = folder if segmenter.scheme.is_nnunets else folder / _FOR_NNUNET
        self._settings: dict[str, object] = {
            "model": segmenter.model.fingerprint,
            "preset": asdict(segmenter.preset),
            "postprocessing": segmenter.postprocessing and segmenter.postprocessing.to_json(),
        }
        if segmenter.scheme != segmenter.usual_scheme:
            self._settings["labels"] = segmenter.scheme.edition
        if segmenter.raw:
            self._settings["raw"] = True
        if (folder / VOLUMES_FILE).exists() and not (folder / _RECEIPTS).is_dir() and not overwrite:
            raise InputError(f"{folder / VOLUMES_FILE} is not ours; {_ELSEWHERE}.")
        folder.mkdir(parents=True, exist_ok=True)
        if probabilities:
            self._describe_for_nnunet()

    def mask_of(self, case: str) -> Path:
        return self.folder / f"{case}.nii.gz"

    def holds(self, path: Path) -> bool:
        """Whether a file is one of our masks."""
        name = path.name.removesuffix(".nii.gz")
        return path.parent.resolve() == self.folder.resolve() and self._receipt_file(name).is_file()

    def made(self, case: Case) -> bool:
        """Whether what discovery took for a case is our own earlier output."""
        if case.files:
            return all(map(self.holds, case.files))
        return case.folder.resolve() == self.folder.resolve() and (self.folder / _RECEIPTS).is_dir()

    def is_done(self, case: Case) -> bool:
        """Raises CaseError if predicting the case would destroy something."""
        mask, extras = self.mask_of(case.name), self._extras(case.name)
        existing = [path for path in (mask, *extras.values()) if path.exists()]
        if inputs := {path.resolve() for path in existing} & {path.resolve() for path in case.files}:
            raise CaseError(case.name, [f"{inputs.pop()}: is an input; choose another output folder"])
        if not existing or self._overwrite:
            return False
        receipt = self._receipt(case.name)
        if receipt is None:
            known = self._receipt_file(case.name).exists()
            origin = "but its receipt is damaged, so its origin is unknown" if known else "and is not ours"
            raise CaseError(case.name, [f"{existing[0]}: exists {origin}; {_ELSEWHERE}"])
        now, roles = inputs_of(case), roles_of(case)
        if receipt.settings != self._settings or not receipt.inputs.keys() & now.keys():
            raise CaseError(
                case.name, [f"{existing[0]}: exists from another model, setting or scan; {_ELSEWHERE}"]
            )
        same_roles = self._roles_from_names if receipt.roles is None else receipt.roles == roles
        trusted = (
            any(flag.startswith(ON_TRUST) for flag in receipt.flags) and not self._segmenter.expected.trust
        )
        current = (
            receipt.inputs == now and same_roles and not trusted and all(map(Path.exists, extras.values()))
        )
        state = receipt.state_of(mask)
        if state is MaskState.EDITED and not current:
            raise CaseError(
                case.name, [f"{mask}: was edited, and predicting again would replace it; {_ELSEWHERE}"]
            )
        return current and state is not MaskState.UNUSABLE

    def write(
        self, case: Case, admitted: Admitted, result: Segmentation, inputs: dict[str, list[int]]
    ) -> None:
        """Nothing that is there goes until all that replaces it is written. `inputs` date from before the reading."""
        mask, extras = self.mask_of(case.name), self._extras(case.name)
        earlier, receipt_file = self._receipt(case.name), self._receipt_file(case.name)
        with ExitStack() as drafts:
            result.save(draft := drafts.enter_context(atomic(mask)))
            writers = self._writers(admitted, result)
            for kind, path in extras.items():
                writers[kind](drafts.enter_context(atomic(path)))
            receipt = Receipt(
                settings=self._settings,
                inputs=inputs,
                roles=roles_of(case),
                files=[path.relative_to(self.folder).as_posix() for path in extras.values()],
                mask_sha256=sha256_of(draft),
                regions=self._segmenter.scheme.regions,
                volumes_ml=result.volumes_ml,
                patient=case.patient,
                flags=list(result.flags),
            )
            replaced = sha256_of(mask) if mask.is_file() else ""
            receipt.model_copy(update={"replaced_sha256": replaced}).write(receipt_file)
        for name in set(earlier.files if earlier else ()) - set(receipt.files):
            if (self.folder / name).resolve().is_relative_to(self.folder.resolve()):
                (self.folder / name).unlink(missing_ok=True)
        receipt.write(receipt_file)

    def write_tables(self, *, without: Collection[str]) -> dict[str, list[str]]:
        """Lists every mask of ours in the folder, also from earlier runs, and returns the flags by case."""
        names = sorted(path.stem for path in (self.folder / _RECEIPTS).glob("*.json"))
        rows, flags = [], {}
        for name in names:
            receipt, mask = self._receipt(name), self.mask_of(name)
            if name in without or not receipt or (state := receipt.state_of(mask)) is MaskState.UNUSABLE:
                continue
            volumes, flags[name] = receipt.volumes_ml, receipt.flags
            if state is MaskState.EDITED:
                volumes, flags[name] = {}, [*receipt.flags, _EDITED]
                with suppress(InputError):
                    volumes = receipt.measure(mask)
            measured = {f"{k}_ml": f"{volumes[k]:.3f}" if k in volumes else "" for k in receipt.volumes_ml}
            about = {"patient": receipt.patient or patient_of(name), "flags": "; ".join(flags[name])}
            rows.append({"case": name} | measured | about)
        if names:
            write_text(
                self.folder / VOLUMES_FILE, csv_text(rows, [] if rows else ["case", "patient", "flags"])
            )
        for name, text in self._segmenter.scheme.colour_tables().items():
            if rows and (self._overwrite or not (self.folder / name).exists()):
                write_text(self.folder / name, text)
        return flags

    def _extras(self, case: str) -> dict[str, Path]:
        wanted = {
            "npz": (self.probabilities, self.for_nnunet / f"{case}.npz"),
            "pkl": (self.probabilities, self.for_nnunet / f"{case}.pkl"),
            "overlay": (self._overlays, self.folder / f"{case}.png"),
            "preparation": (self._segmenter.raw, self.folder / f"{case}_preparation.png"),
        }
        return {kind: path for kind, (asked, path) in wanted.items() if asked}

    def _writers(self, admitted: Admitted, result: Segmentation) -> Mapping[str, Callable[[Path], object]]:
        def overlay(path: Path) -> None:
            from nnunet_gmln.prediction.overlay import write_overlay  # matplotlib is slow to import

            write_overlay(
                path, admitted, result, self._segmenter.expected.channels, self._segmenter.scheme.names
            )

        writers: dict[str, Callable[[Path], object]] = {"overlay": overlay}
        if admitted.raw:
            writers["preparation"] = admitted.raw.write_picture
        if result.probabilities is not None:
            maps, properties = self._segmenter.layout.as_the_reader_has_it(
                result.probabilities, result.labels
            )
            writers["npz"] = lambda path: np.savez_compressed(path, probabilities=maps)
            writers["pkl"] = lambda path: path.write_bytes(pickle.dumps(properties))
        return writers

    def _describe_for_nnunet(self) -> None:
        """nnUNetv2_ensemble looks for the plans and dataset.json beside the probabilities."""
        description = self._segmenter.model.description
        for name, content, keys in (
            ("plans.json", description.plans, ["image_reader_writer"]),
            ("dataset.json", description.dataset_json, ["labels", "regions_class_order"]),
        ):
            path, beside_masks = self.for_nnunet / name, self.folder / name
            if self._overwrite or not path.exists():
                write_json(path, content)
            elif any(read_json(path, dict).get(key) != content.get(key) for key in keys):
                raise InputError(f"{path} describes another model; {_ELSEWHERE}.")
            # The first release wrote them beside the masks, whatever values those held.
            ours = (self.folder / _RECEIPTS).is_dir() and not any(self.folder.glob("fold_*"))
            if (
                ours
                and beside_masks != path
                and beside_masks.is_file()
                and read_json(beside_masks) == content
            ):
                beside_masks.unlink()

    def _receipt_file(self, case: str) -> Path:
        return self.folder / _RECEIPTS / f"{case}.json"

    def _receipt(self, case: str) -> Receipt | None:
        return Receipt.read(self._receipt_file(case), self._segmenter.usual_scheme.regions)
