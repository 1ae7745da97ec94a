"""Generated brains with tumours, laid out like a BraTS download, for demos and tests."""

from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from nnunet_gmln.brats.editions import Edition, Tissue, get_edition
from nnunet_gmln.files import atomic
from nnunet_gmln.scans.names import MODALITIES

_FIELD_OF_VIEW_MM3 = 4.9e6  # Whatever the shape, the brain gets an adult's volume.

# Mean intensities in T1, T1ce, T2 and FLAIR.
_WHITE_MATTER = (620, 570, 440, 450)
_GREY_MATTER = (480, 490, 620, 540)
_FLUID = (220, 280, 1300, 160)
_VESSELS = (0, 650, -40, 0)  # added
_TUMOUR = {
    Tissue.OEDEMA: (470, 470, 950, 950),
    Tissue.ENHANCING: (450, 1200, 780, 760),
    Tissue.NECROSIS: (320, 330, 1100, 640),
    Tissue.CYST: (260, 270, 1400, 850),
    Tissue.CAVITY: (130, 140, 1450, 300),
    Tissue.TARGET: (450, 1200, 780, 760),
}


def write_phantoms(
    folder: Path,
    cases: int,
    *,
    shape: tuple[int, int, int] = (40, 48, 40),
    edition: str = "2021",
    seed: int = 0,
) -> list[str]:
    """Writes labelled, skull-stripped cases of one patient each and returns their names.

    `shape` is in NIfTI's axis order. Voxels are cubes, of 4 mm at the default shape.
    """
    chosen = get_edition(edition)
    spacing = round((_FIELD_OF_VIEW_MM3 / np.prod(shape)) ** (1 / 3), 2)
    affine = np.diag([-spacing, -spacing, spacing, 1])
    names = [_case_name(chosen, index) for index in range(cases)]
    for index, name in enumerate(names):
        scans, label = draw_phantom(shape, chosen, np.random.default_rng([seed, index]))
        for path, voxels in _layout(chosen, name, scans, label).items():
            with atomic(Path(folder) / f"{path}.nii.gz") as draft:
                nibabel.save(nibabel.Nifti1Image(voxels, affine), draft)
    return names


def draw_phantom(
    shape: tuple[int, int, int], edition: Edition, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """T1, T1ce, T2 and FLAIR as (4, *shape) int16, and the label map in the edition's values."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)

    def radius(centre: np.ndarray, semi_axes: np.ndarray) -> np.ndarray:
        """1 on the surface of a slightly dented ellipsoid, 0 at its centre."""
        offsets = [(axis - at) / size for axis, at, size in zip(axes, centre, semi_axes, strict=True)]
        dents = sum(np.sin(3 * offset + random.uniform(0, 2 * np.pi)) for offset in offsets)
        return np.asarray(np.sqrt(sum(offset**2 for offset in offsets)) * (1 + 0.025 * dents))

    def texture(grain: float) -> np.ndarray:
        """Smooth noise of unit spread, whose grain is a share of the field of view."""
        noise = ndimage.gaussian_filter(
            random.standard_normal(shape, np.float32), 0.4 + grain * np.array(shape)
        )
        return noise / noise.std()

    brain = radius(np.zeros(3), random.uniform(0.8, 0.88, 3))
    folds = brain + 0.3 * texture(1 / 45)  # from white matter through the cortex into a sulcus
    for side in (-1, 1):
        folds[radius(np.array([0.12 * side, 0, 0.05]), np.array([0.07, 0.28, 0.1])) < 1] = 2
    tissues = zip(_WHITE_MATTER, _GREY_MATTER, _FLUID, strict=True)
    means = np.stack([np.interp(folds, (0.4, 0.95, 1.7), tissue) for tissue in tissues], -1, dtype=np.float32)
    means += np.clip(texture(1 / 90) + brain - 2.3, 0, 1)[..., None] * _VESSELS

    centre = random.uniform(-0.27, 0.27, 3)
    semi_axes = random.uniform(0.3, 0.42) * random.uniform(0.85, 1.15, 3)
    tumour = radius(centre, semi_axes)
    core = random.uniform(0.62, 0.74)
    pocket = radius(centre + semi_axes * (0, 0, 0.7), 0.4 * semi_axes) < 1
    extents = (tumour < 1, tumour < core, tumour < 0.55 * core, pocket, pocket, tumour < core)
    label = np.zeros(shape, np.uint8)
    for (tissue, intensities), extent in zip(_TUMOUR.items(), extents, strict=True):
        if tissue in edition.labels:
            means[extent], label[extent] = intensities, edition.labels[tissue]

    shading = 1 + sum(random.uniform(-0.05, 0.05) * axis for axis in axes)
    scans = np.moveaxis(means, -1, 0) * shading + random.normal(0, 25, (4, *shape))
    scans = np.maximum(scans * random.uniform(0.7, 1.4, (4, 1, 1, 1)), 1)
    return (scans * (brain < 1)).astype(np.int16), label * (brain < 1)


def _case_name(edition: Edition, index: int) -> str:
    match edition.name:
        case "2017" | "2018" | "2019":
            return f"Brats{edition.name[2:]}_PHANTOM_{index:03}_1"
        case "2020":
            return f"BraTS20_Training_{index + 1:03}"
        case "2021":
            return f"BraTS2021_{index:05}"
        case "msd":
            return f"BRATS_{index + 1:03}"
        case "2024-goat":
            return f"BraTS-GoAT-{index:05}"
        case "2024-men-rt":
            return f"BraTS-MEN-RT-{index:04}-1"
    after_treatment = edition.name == "2024-gli" or (edition.name == "2025-gli" and index % 2 == 0)
    return f"BraTS-{edition.challenge}-{index:05}-{100 * after_treatment:03}"


def _layout(edition: Edition, name: str, scans: np.ndarray, label: np.ndarray) -> dict[str, np.ndarray]:
    if edition.name == "msd":
        return {f"imagesTr/{name}": np.moveaxis(scans[[3, 0, 1, 2]], 0, -1), f"labelsTr/{name}": label}
    if edition.name == "2024-men-rt":
        return {f"{name}/{name}_t1c": scans[MODALITIES.index("T1ce")], f"{name}/{name}_gtv": label}
    grade = "HGG/" if edition.name in ("2018", "2019") else ""
    suffixes = "_t1 _t1ce _t2 _flair _seg" if edition.protocol == "legacy" else "-t1n -t1c -t2w -t2f -seg"
    paths = (f"{grade}{name}/{name}{suffix}" for suffix in suffixes.split())
    return dict(zip(paths, (*scans, label), strict=True))
