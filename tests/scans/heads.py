"""Heads that are functions of position, so that any scan of them has a known truth, and DICOM files of them."""

import locale

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.volumes import Volume

_SEMI_AXES = np.array([62.0, 78.0, 58.0])
TUMOUR_CENTRE, TUMOUR_RADIUS = np.array([22.0, -18.0, 12.0]), 17
# Air, scalp, bone, fluid, grey matter, white matter and tumour.
_INTENSITIES = {
    "T1": (0, 950, 70, 200, 480, 640, 400),
    "T1ce": (0, 900, 80, 210, 500, 620, 1100),
    "T2": (0, 600, 60, 1200, 640, 430, 900),
    "FLAIR": (0, 650, 50, 150, 540, 420, 950),
}


def grid(size, spacing, degrees=(0, 0, 0), centre=(0, 0, 0)):
    axes = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    origin = centre - axes @ ((np.array(size) - 1) * spacing / 2)
    return Grid(size, spacing, tuple(origin), tuple(axes.ravel()))


def points_of(on):
    """[z, y, x, coordinate] in the scanner."""
    indices = np.moveaxis(np.indices(on.size[::-1], np.float32)[::-1], 0, -1)
    return (indices * on.spacing) @ np.reshape(on.direction, (3, 3)).T + on.origin


def in_brain(points):
    return np.linalg.norm(points / _SEMI_AXES, axis=-1) < 1


def in_tumour(points):
    return np.linalg.norm(points - TUMOUR_CENTRE, axis=-1) < TUMOUR_RADIUS


def scan(channel, on, *, degrees=(0, 0, 0), shift=(0, 0, 0), person=0):
    """The head of `person`, after it has turned and then shifted."""
    points = (points_of(on) - shift) @ Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    random = np.random.default_rng(person)
    waves = np.float32(random.normal(0, 0.13, (3, 16))), np.float32(random.uniform(0, 7, 16))
    folds = np.sin(np.float32(points) @ waves[0] + waves[1]).sum(axis=-1)
    folds += 0.4 * np.sin(np.float32(points * (-1, 1, 1)) @ waves[0] + waves[1]).sum(
        axis=-1
    )  # The sides are alike.
    radius = np.linalg.norm(points / _SEMI_AXES, axis=-1)
    conditions = [radius > 1.2, radius > 1.1, radius > 1, in_tumour(points), folds < -3, folds < 0]
    tissue = np.select(conditions, [0, 1, 2, 6, 3, 4], 5)
    noise = np.random.default_rng(list(channel.encode())).normal(0, 15, tissue.shape)
    return Volume(np.abs(np.take(_INTENSITIES[channel], tissue) + noise).astype(np.int16), on)


def write_series(folder, volume, description, *, number=1, patient="Doe^Jane", day="20200102", tags=()):
    """Returns the files from the first slice to the last. Their names and numbers are in no such order."""
    folder.mkdir(parents=True, exist_ok=True)
    image, files = volume.grid.image(volume.voxels), []
    study = f"1.2.826.0.1.3680043.2.1125.{sum(patient.encode())}.{day}"
    language = locale.setlocale(locale.LC_ALL)
    writer = sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.KeepOriginalImageUIDOn()
    for index, shuffled in enumerate(np.random.default_rng(number).permutation(image.GetDepth())):
        plane = image[:, :, index]
        for tag, value in {
            "0008|0020": day,
            "0008|0060": "MR",
            "0008|103e": description,
            "0010|0010": patient,
            "0010|0020": f"MRN{sum(patient.encode())}",
            "0020|000d": study,
            "0020|000e": f"{study}.{number}",
            "0020|0011": str(number),
            "0020|0013": str(shuffled),
            "0020|0032": _decimals(image.TransformIndexToPhysicalPoint((0, 0, index))),
            "0020|0037": _decimals(np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()),
            **dict(tags),
        }.items():
            plane.SetMetaData(tag, value)
        files.append(folder / f"IM{number:03}{shuffled:03}")
        writer.SetFileName(str(files[-1]))
        writer.Execute(plane)
    locale.setlocale(locale.LC_ALL, language)  # The writer resets it.
    return files


def _decimals(values):
    return "\\".join(f"{value:.7f}" for value in values)
