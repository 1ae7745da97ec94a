"""The one reader and writer of image files.

SimpleITK reads a NIfTI file that was cut short without complaint, and takes the voxels of `x.nii.gz` from an
`x.nii` beside it. So NIfTI files are read here, and SimpleITK reads the other formats.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import SimpleITK as sitk
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header, Nifti1Pair
from nibabel.spatialimages import HeaderDataError, SpatialImage

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans import nifti
from nnunet_gmln.scans.grid import Grid

Image = (
    sitk.Image | SpatialImage | tuple[np.ndarray, np.ndarray]
)  # the last: voxels [x, y, z] and their affine

MAX_VOXELS = 512 * 512 * 1024
_CHUNK_BYTES = 2**18


class CutShort(InputError):
    """A file that was not written or copied to its end."""


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray  # [z, y, x] as stored
    grid: Grid
    header: Nifti1Header | None = None
    edition: str | None = None  # whose labels it holds, if it is a mask that says so

    @property
    def affine(self) -> np.ndarray:
        """As nibabel reads it."""
        return self.header.get_best_affine() if self.header else self.grid.affine


def read_volume(path: Path) -> Volume:
    """The single 3-D volume in a file. NaN becomes 0."""
    volumes = read_volumes(path)
    if len(volumes) != 1:
        raise InputError(f"{path}: holds {len(volumes)} volumes, where one is expected")
    return volumes[0]


def read_volumes(path: Path) -> list[Volume]:
    """The 3-D volumes in a file: one, or those along its fourth dimension."""
    try:
        if not path.stat().st_size:
            raise CutShort(f"{path}: the file is empty")
        return _read_nifti(path) if _is_nifti(path) else [_read_other(path)]
    except CutShort:
        raise
    except (EOFError, igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise CutShort(f"{path}: the file is cut short or damaged; copy or download it again") from error
    except MemoryError as error:
        raise InputError(f"{path}: is too large for this machine's memory") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except (ValueError, OverflowError, RuntimeError, HeaderDataError) as error:
        raise InputError(f"{path}: {str(error).strip().splitlines()[-1]}") from error


def as_volume(image: Image) -> Volume:
    """From an image in memory. Its voxels are indexed [z, y, x], however the library indexes them."""
    if isinstance(image, sitk.Image):
        if image.GetDimension() != 3 or image.GetNumberOfComponentsPerPixel() != 1:
            raise InputError("it is not a single 3-D volume")
        voxels, grid, header = sitk.GetArrayFromImage(image), Grid.of(image), None
    elif not isinstance(image, SpatialImage) and not (isinstance(image, tuple) and len(image) == 2):
        raise InputError("it is no SimpleITK or nibabel image, and no pair of an array and its affine")
    else:
        array, affine = (image.dataobj, image.affine) if isinstance(image, SpatialImage) else image
        _check_shape(np.shape(array))
        if math.prod(np.shape(array)[3:]) != 1:
            raise InputError("it is not a single 3-D volume")
        voxels = np.asarray(array).reshape(np.shape(array)[:3]).T
        header = nifti.geometry_only(image.header) if isinstance(image, Nifti1Pair) else None
        grid = (
            nifti.grid_of(header)
            if header
            else Grid.from_affine(voxels.shape[::-1], np.asarray(affine, float))
        )
    _check_shape(voxels.shape)
    if voxels.dtype.kind not in "buif":
        raise InputError(f"its voxels are not real numbers ({voxels.dtype})")
    return Volume(_finite(voxels.astype(np.float32) if voxels.dtype.char in "?e" else voxels), grid, header)


def write_volume(path: Path, voxels: np.ndarray, like: Volume, edition: str | None = None) -> None:
    """Writes `voxels` with the geometry of `like`, keeping both its qform and its sform. Not atomic."""
    if not _is_nifti(path):
        sitk.WriteImage(like.grid.image(voxels), path, useCompression=True)
        return
    header, dtype = like.header or nifti.header_for(like.grid), voxels.dtype.newbyteorder("=")
    compress = path.suffix.lower() == ".gz"
    with igzip.GzipFile(path, "wb", compresslevel=1, mtime=0) if compress else path.open("wb") as file:
        file.write(nifti.header_bytes(header, dtype, edition))
        for plane in voxels:
            file.write(plane.astype(dtype, copy=False).tobytes())


def _is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def _read_nifti(path: Path) -> list[Volume]:
    with _open(path) as stream:
        header = nifti.read_header(stream)
        shape = header.get_data_shape()
        _check_shape(shape)
        voxels = _read_array(stream, math.prod(shape), header.get_data_dtype())
        stream.read(_CHUNK_BYTES)  # gzip verifies its checksum on reaching the end.
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = (voxels * np.float64(slope) + intercept).astype(np.float32)
    edition, header = nifti.edition_in(header), nifti.geometry_only(header)
    grid = nifti.grid_of(header)
    return [Volume(volume, grid, header, edition) for volume in _finite(voxels).reshape(-1, *shape[2::-1])]


def _read_array(stream: IO[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    """In chunks, which stay in the processor's cache."""
    content = np.empty(count * dtype.itemsize, np.uint8)
    for start in range(0, len(content), _CHUNK_BYTES):
        part = content[start : start + _CHUNK_BYTES]
        if len(chunk := stream.read(len(part))) < len(part):
            raise EOFError
        part[:] = np.frombuffer(chunk, np.uint8)
    return content.view(dtype).astype(dtype.newbyteorder("="), copy=False)


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        # Browsers and archive tools unpack files without renaming them, so the name does not tell.
        yield igzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file


def _check_shape(shape: tuple[int, ...]) -> None:
    size = "x".join(map(str, shape))
    if len(shape) < 3 or min(shape) < 1:
        raise InputError(f"it is not a 3-D volume (size {size})")
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"its {size} voxels are past the limit of {MAX_VOXELS:,} (512x512x1024)")


def _finite(voxels: np.ndarray) -> np.ndarray:
    if voxels.dtype.kind != "f" or np.isfinite(voxels).all():
        return voxels
    if np.isinf(voxels).any():
        raise InputError("it holds infinite values")
    return np.where(np.isnan(voxels), 0, voxels)


def _read_other(path: Path) -> Volume:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    _check_shape(reader.GetSize())
    if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
        raise InputError("it is not a single 3-D volume")
    return Volume(_finite(sitk.GetArrayFromImage(reader.Execute())), Grid.of(reader))
