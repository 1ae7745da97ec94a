"""NIfTI headers: what they must hold, and the grid that they describe."""

from typing import IO

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.grid import RAS_TO_LPS, Grid

_FIRST_VOXEL = 352
_REAL_TYPES = (2, 4, 8, 16, 64, 256, 512, 768, 1024, 1280)
_MM_PER_UNIT = {1: 1e3, 3: 1e-3}  # metres and microns
_SCANNER_CODE = 1
_EDITION_NOTE = "nnunet-gmln labels: "  # in the header's description, so that it follows a copied mask


def read_header(stream: IO[bytes]) -> Nifti1Header:
    """Of NIfTI-1 or NIfTI-2. Leaves the stream at the first voxel."""
    block = stream.read(Nifti1Header.sizeof_hdr)
    if len(block) < Nifti1Header.sizeof_hdr and block[:2] in (b"", b"\x1f", b"\x5c", b"\x5c\x01"):
        raise EOFError  # It begins as gzip or NIfTI does.
    if block.lstrip().startswith(b"<"):
        raise InputError("this is a web page, not a NIfTI file; download it again")
    kind = Nifti2Header if block[4:8] == b"n+2\0" else Nifti1Header
    block += stream.read(kind.sizeof_hdr - len(block))
    if len(block) < kind.sizeof_hdr or not (kind is Nifti2Header or block.endswith(b"n+1\0")):
        raise InputError("this is not a NIfTI file")
    header = kind(block, check=False)
    if header["datatype"] not in _REAL_TYPES:
        raise InputError(f"its voxels are not real numbers (NIfTI data type {header['datatype']})")
    stream.seek(max(header.get_data_offset(), kind.single_vox_offset))
    return header


def header_bytes(geometry: Nifti1Header, dtype: np.dtype, edition: str | None) -> bytes:
    """All that comes before the first voxel."""
    header = geometry.copy()
    header.set_data_dtype(dtype)
    header["descrip"] = f"{_EDITION_NOTE}{edition}" if edition else ""
    return header.binaryblock.ljust(_FIRST_VOXEL, b"\0")


def edition_in(header: Nifti1Header) -> str | None:
    return header["descrip"].item().decode("latin-1").partition(_EDITION_NOTE)[2] or None


def geometry_only(source: Nifti1Header) -> Nifti1Header:
    """A NIfTI-1 header for one unscaled 3-D volume on the same grid, with none of the source's free text."""
    header = Nifti1Header()
    header.set_data_shape(source.get_data_shape()[:3])
    header.set_slope_inter(1, 0)
    header["pixdim"][:4] = source["pixdim"][:4]
    for field in source:
        if field.startswith(("qform", "quatern", "qoffset", "sform", "srow", "xyzt")):
            header[field] = source[field]
    header.set_data_offset(_FIRST_VOXEL)
    return header


def header_for(grid: Grid) -> Nifti1Header:
    header = Nifti1Header()
    header.set_data_shape(grid.size)
    header.set_qform(grid.affine, _SCANNER_CODE)
    header.set_sform(grid.affine, _SCANNER_CODE)
    header.set_xyzt_units("mm")
    return geometry_only(header)


def grid_of(header: Nifti1Header) -> Grid:
    """As SimpleITK, and so nnU-Net, reads it; but a tiny shear, which SimpleITK refuses, is evened out."""
    size, unit = header.get_data_shape(), _MM_PER_UNIT.get(header["xyzt_units"] & 7, 1.0)
    sides = np.abs(np.nan_to_num(header["pixdim"][1:4], posinf=0, neginf=0)).astype(float)
    sides[sides == 0] = 1
    affine = RAS_TO_LPS
    if header["qform_code"] > 0:
        rigid = header.copy()
        rigid["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *sides]
        affine = rigid.get_qform().astype(np.float32)
    if header["sform_code"] > 0:
        sform = header.get_sform()
        preferred = header["sform_code"] == _SCANNER_CODE or np.allclose(sform, affine, atol=1e-4)
        if header["qform_code"] <= 0 or (preferred and Grid.has_right_angles(sform)):
            affine = sform
    return Grid.from_affine(size, np.diag([unit, unit, unit, 1]) @ affine, tuple((sides * unit).tolist()))


def voxel_size_by_sform(header: Nifti1Header) -> np.ndarray | None:
    """What the sform says, if that contradicts the header's own voxel size."""
    sides = np.linalg.norm(header.get_sform()[:3, :3], axis=0)
    agrees = header["sform_code"] <= 0 or np.allclose(sides, np.abs(header["pixdim"][1:4]), rtol=0.02, atol=0)
    return None if agrees else sides
