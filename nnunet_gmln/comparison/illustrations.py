"""What the report shows beyond the scores: example cases, and GMLN's graph."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from nnunet_gmln.brats.labels import on_grid
from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.findings import EdgeWeights, Example, Row
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.comparison.scorer import Scorer
from nnunet_gmln.evaluation.metrics import Metric
from nnunet_gmln.evaluation.reading import IGNORED
from nnunet_gmln.scans.cases import channel_names
from nnunet_gmln.scans.masks import bounding_box
from nnunet_gmln.scans.names import modality_of
from nnunet_gmln.scans.overlay import draw_overlay, fullest_slice, upright
from nnunet_gmln.scans.volumes import read_volume

_CASES_FOR_EDGES = 4


def examples(
    rows: Mapping[Run, Row], metric: Metric, scorer: Scorer, references: Path, scans: Path | None
) -> list[Example]:
    """Among the cases that the most runs have. Without the scans, the masks are drawn on black."""
    merits: dict[str, list[float]] = {}
    for row in rows.values():
        for case, scores in row.scores.items():
            merits.setdefault(case, []).append(metric.merit(scores))
    most = max(map(len, merits.values()))
    ranked = sorted(
        (case for case in merits if len(merits[case]) == most), key=lambda case: fmean(merits[case])
    )
    chosen = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
    return [
        Example(rank, case, _pictures(case, rows, metric, scorer, references, scans))
        for rank, case in chosen.items()
    ]


def _pictures(
    case: str, rows: Mapping[Run, Row], metric: Metric, scorer: Scorer, references: Path, scans: Path | None
) -> list[tuple[str, np.ndarray]]:
    dataset = next(iter(rows)).folder.dataset_json
    channels, ending = channel_names(dataset), dataset["file_ending"]
    channel = next((index for index, name in enumerate(channels) if modality_of(name) == "T1ce"), 0)
    reference = scorer.labels.read([references / (case + ending)])
    masks = {"Reference": np.where(reference.voxels == IGNORED, 0, reference.voxels)}
    for run, row in rows.items():
        if case in row.scores:
            caption = f"{row.name}: {row.values(metric, [case])[0, 0]:.1f}"
            masks[caption] = scorer.read(run.file(row.folds[case], case), reference)
    image = np.zeros_like(reference.voxels)
    if scans and (path := scans / f"{case}_{channel:04d}{ending}").is_file():
        image = on_grid(read_volume(path), reference.grid, str(path), "its label", trust_voxel_order=True)
        masks = {channels[channel]: np.zeros_like(reference.voxels), **masks}
    image, pixel_mm = upright(image, reference.grid)
    masks = {caption: upright(mask, reference.grid)[0] for caption, mask in masks.items()}
    at = fullest_slice(next((mask for mask in masks.values() if mask.any()), masks["Reference"]))
    shown = np.any([image[at], *(mask[at] for mask in masks.values())], axis=0)
    view: tuple[int | slice, ...] = (
        (at, *bounding_box(shown[None], margin=3)[1:]) if image[at].any() else (at,)
    )
    return [(caption, draw_overlay(image[view], mask[view], pixel_mm)) for caption, mask in masks.items()]


def edge_weights(run: Run, preprocessed: Path | None, cache: Cache) -> EdgeWeights | None:
    """From the first finished fold. None without a graph of several modalities, or without its data."""
    channels = channel_names(run.folder.dataset_json)
    is_gmln = run.folder.trainer.startswith("nnUNetTrainerGMLN") or run.network == "GMLN"
    fold = min(run.folds)
    checkpoint = run.folder.fold(fold).final_checkpoint
    if not (is_gmln and len(channels) > 1 and preprocessed and checkpoint.is_file()):
        return None
    if not (data := preprocessed / run.folder.configuration["data_identifier"]).is_dir():
        return None
    weights = cache.get(
        f"edges/{run.folder.path.name}/{fold}", [checkpoint], partial(_edges, run, fold, data)
    )
    return EdgeWeights(f"{run.name}, fold {fold}", channels, np.array(weights)) if weights else None


def _edges(run: Run, fold: int, data: Path) -> list[Any]:
    import torch
    from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

    from nnunet_gmln.architectures.gmln.graph_interaction import GraphInteraction
    from nnunet_gmln.results.loading import load_model

    network: Any = load_model(run.folder.path, [fold]).network(str(fold))
    if (graph := next((m for m in network.modules() if isinstance(m, GraphInteraction)), None)) is None:
        return []
    weights: list[Any] = []
    graph.register_forward_hook(lambda _, __, edges: weights.append(edges[0].tolist()))
    cases = list(run.folds[fold][:_CASES_FOR_EDGES])
    dataset = infer_dataset_class(str(data))(str(data), cases)
    for case in cases:
        image = dataset.load_case(case)[0]
        sides = zip(image.shape[1:], run.folder.configuration["patch_size"], strict=True)
        centre = (slice(max(0, (size - side) // 2), min(size, (size + side) // 2)) for size, side in sides)
        with torch.inference_mode():
            network(torch.tensor(image[:, *centre], dtype=torch.float32)[None])
    return weights
