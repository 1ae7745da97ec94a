"""The one reader and writer of image files.

SimpleITK reads a NIfTI file that was cut short without complaint, and takes the voxels of `x.nii.gz` from an
`x.nii` beside it. So it only interprets the geometry, as it does for nnU-Net, and the voxels are read here.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np
import SimpleITK as sitk
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header
from nibabel.spatialimages import HeaderDataError

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.grid import Grid

MAX_VOXELS = 512 * 512 * 1024
_HEADER_BYTES = 348
_FIRST_VOXEL = 352
_CHUNK_BYTES = 2**18
_EDITION_NOTE = "nnunet-gmln labels: "  # in the header's description, so that it follows a copied mask
_CUT_SHORT = "the file is cut short or damaged; copy or download it again"


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray  # [z, y, x] as stored
    grid: Grid
    header: Nifti1Header | None = None
    edition: str | None = None  # whose labels it holds, if it is a mask that says so


def read_volume(path: Path) -> Volume:
    """The single 3-D volume in a file. NaN becomes 0."""
    volumes = read_volumes(path)
    if len(volumes) != 1:
        raise InputError(f"{path}: holds {len(volumes)} volumes, where one is expected")
    return volumes[0]


def read_volumes(path: Path) -> list[Volume]:
    """The 3-D volumes in a file: one, or those along its fourth dimension."""
    try:
        return _read_nifti(path) if _is_nifti(path) else [_read_other(path)]
    except (EOFError, igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise InputError(f"{path}: {_CUT_SHORT}") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except (ValueError, OverflowError, RuntimeError, HeaderDataError) as error:
        raise InputError(f"{path}: {str(error).strip().splitlines()[-1]}") from error


def write_volume(path: Path, voxels: np.ndarray, like: Volume, edition: str | None = None) -> None:
    """Writes `voxels` with the geometry of `like`, keeping both its qform and its sform. Not atomic."""
    if like.header is None or not _is_nifti(path):
        sitk.WriteImage(like.grid.image(voxels), path, useCompression=True)
        return
    header = like.header.copy()
    header.set_data_dtype(voxels.dtype)
    header["descrip"] = f"{_EDITION_NOTE}{edition}" if edition else ""
    dtype = header.get_data_dtype()
    compress = path.suffix.lower() == ".gz"
    with igzip.GzipFile(path, "wb", compresslevel=1, mtime=0) if compress else path.open("wb") as file:
        file.write(_single_file_header(header))
        for plane in voxels:
            file.write(plane.astype(dtype, copy=False).tobytes())


def _is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def _read_nifti(path: Path) -> list[Volume]:
    with _open(path) as stream:
        header = _parse_header(stream.read(_HEADER_BYTES))
        shape = header.get_data_shape()
        _check_shape(shape)
        stream.seek(max(header.get_data_offset(), _FIRST_VOXEL))
        voxels = _read_array(stream, math.prod(shape), header.get_data_dtype())
        stream.read(_CHUNK_BYTES)  # gzip verifies its checksum on reaching the end.
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = (voxels * np.float64(slope) + intercept).astype(np.float32)
    edition = header["descrip"].item().decode("latin-1").partition(_EDITION_NOTE)[2] or None
    header = _geometry_only(header)
    grid = _grid_of(header)
    return [Volume(volume, grid, header, edition) for volume in _finite(voxels).reshape(-1, *shape[2::-1])]


def _read_array(stream: IO[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    """In chunks, which stay in the processor's cache."""
    content = np.empty(count * dtype.itemsize, np.uint8)
    for start in range(0, len(content), _CHUNK_BYTES):
        part = content[start : start + _CHUNK_BYTES]
        if len(chunk := stream.read(len(part))) < len(part):
            raise InputError(_CUT_SHORT)
        part[:] = np.frombuffer(chunk, np.uint8)
    return content.view(dtype).astype(dtype.newbyteorder("="), copy=False)


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        # Browsers and archive tools unpack files without renaming them, so the name does not tell.
        yield igzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file


def _parse_header(block: bytes) -> Nifti1Header:
    if not block:
        raise InputError("the file is empty")
    if block.lstrip().startswith(b"<"):
        raise InputError("this is a web page, not a NIfTI file; download it again")
    if not block.endswith(b"n+1\0") or len(block) < _HEADER_BYTES:
        raise InputError("this is not a NIfTI-1 file")
    header = Nifti1Header(block, check=False)
    if header["datatype"] not in (2, 4, 8, 16, 64, 256, 512, 768, 1024, 1280):
        raise InputError(f"its voxels are not real numbers (NIfTI data type {header['datatype']})")
    return header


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


def _geometry_only(source: Nifti1Header) -> Nifti1Header:
    """A header for one unscaled 3-D volume on the same grid, with none of the source's free text."""
    header = Nifti1Header()
    header.set_data_shape(source.get_data_shape()[:3])
    header.set_slope_inter(1, 0)
    header["pixdim"][:4] = source["pixdim"][:4]
    for field in source:
        if field.startswith(("qform", "quatern", "qoffset", "sform", "srow", "xyzt")):
            header[field] = source[field]
    header.set_data_offset(_FIRST_VOXEL)
    return header


def _single_file_header(header: Nifti1Header) -> bytes:
    return header.binaryblock.ljust(_FIRST_VOXEL, b"\0")


def _grid_of(header: Nifti1Header) -> Grid:
    with TemporaryDirectory() as folder:
        path = Path(folder, "header.nii")
        path.write_bytes(_single_file_header(header))
        return Grid.of(_inspect(path))


def _inspect(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _read_other(path: Path) -> Volume:
    reader = _inspect(path)
    _check_shape(reader.GetSize())
    if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
        raise InputError("it is not a single 3-D volume")
    return Volume(_finite(sitk.GetArrayFromImage(reader.Execute())), Grid.of(reader))
