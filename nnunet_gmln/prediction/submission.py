"""An archive for the BraTS server, which takes one mask a case, named to end in its number, and no other file."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZipFile, is_zipfile

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic
from nnunet_gmln.scans.names import listed

_NUMBER = re.compile(r"\d+([-_]\d{1,3})?$")


def check_submission(archive: Path, cases: Sequence[str], *, overwrite: bool) -> None:
    """Refuses before any work what the server would refuse after it."""
    if archive.suffix.lower() != ".zip":
        raise InputError(f"A submission is a .zip file, which {archive} is not.")
    if archive.exists() and not overwrite and not _holds_only(archive, cases):
        raise InputError(f"{archive} exists and holds other files; choose another name, or pass --overwrite.")
    by_number = defaultdict(list)
    for case in cases:
        by_number[match[0] if (match := _NUMBER.search(case)) else None].append(case)
    if unfit := [
        case for number, named in by_number.items() if not number or len(named) > 1 for case in named
    ]:
        raise InputError(
            f"The server tells cases apart by the number that ends their names, as in BraTS-GLI-00001-000, and "
            f"these have none of their own: {listed(unfit)}. Rename them in a table from `nnunet-gmln cases`."
        )


def write_submission(archive: Path, masks: Sequence[Path]) -> None:
    with atomic(archive) as draft, ZipFile(draft, "w", strict_timestamps=False) as zipped:
        for mask in masks:
            zipped.write(mask, mask.name)


def _holds_only(archive: Path, cases: Sequence[str]) -> bool:
    if not is_zipfile(archive):
        return False
    with ZipFile(archive) as zipped:
        return set(zipped.namelist()) <= {f"{case}.nii.gz" for case in cases}
