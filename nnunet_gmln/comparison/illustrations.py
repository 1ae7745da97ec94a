"""What the report shows beyond the scores: example cases, and GMLN's graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_gmln.brats.labels import on_grid
from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.findings import EdgeWeights, Endpoint, Example, Row, with_mean
from nnunet_gmln.comparison.outcomes import MaskSet
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.reading import IGNORED
from nnunet_gmln.evaluation.rules import Rules
from nnunet_gmln.scans.cases import Source, channel_names
from nnunet_gmln.scans.masks import bounding_box
from nnunet_gmln.scans.names import case_key, listed, modality_of
from nnunet_gmln.scans.overlay import draw_overlay, fullest_slice, upright
from nnunet_gmln.scans.volumes import read_volumes

Scans = Mapping[str, Source]  # of one case, by channel

_CASES_FOR_EDGES = 4


def label_names(rules: Rules) -> dict[int, str]:
    """By the values that are scored."""
    if rules.edition:
        return dict(sorted((value, str(tissue)) for tissue, value in rules.edition.labels.items()))
    regions = rules.protocol.regions
    single = {values[0]: name for name, values in regions.items() if len(values) == 1}
    return {value: single.get(value, f"label {value}") for value in sorted(set().union(*regions.values()))}


def chosen_cases(wanted: Sequence[str], cases: Collection[str]) -> list[str]:
    known = {case_key(case): case for case in cases}
    for name in wanted:
        if case_key(name) not in known:
            raise InputError(f"--example: no case is called {name!r}. There are {listed(sorted(cases), 3)}.")
    return list(dict.fromkeys(known[case_key(name)] for name in wanted))


def examples(
    shown: Mapping[Row, MaskSet],
    endpoint: Endpoint,
    references: Mapping[str, Sequence[Path]],
    scans: Callable[[str], Scans],
    chosen: Sequence[str],
) -> list[Example]:
    """By default the best, median and worst of the cases that the most methods have. Each shows its first run."""
    metric, values = endpoint.metric, dict[str, dict[Row, float]]()
    for row in shown:
        scores = row.repeats[0].scores
        table = with_mean(np.array([metric.values(each) for each in scores.values()]))
        for case, value in zip(scores, table[:, endpoint.column], strict=True):
            values.setdefault(case, {})[row] = value
    most = max(map(len, values.values()))
    means = {case: np.mean(list(own.values())) for case, own in values.items() if len(own) == most}
    ranked = sorted(
        (case for case in means if not np.isnan(means[case])), key=lambda case: metric.sign * means[case]
    )
    titles = {case: case for case in chosen if case in values}
    if ranked and not chosen:
        picks = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
        titles = {f"{rank} case: {case}": case for rank, case in picks.items()}
    found = []
    for title, case in titles.items():
        captions = {
            row.name + f": {value:.1f}" * bool(np.isfinite(value)): shown[row]
            for row, value in values[case].items()
        }
        found.append(Example(title, _pictures(case, captions, references[case], scans(case))))
    return found


def _pictures(
    case: str, sets: Mapping[str, MaskSet], references: Sequence[Path], scans: Scans
) -> list[tuple[str, np.ndarray]]:
    """Without a scan that can be read, the masks are drawn on black."""
    reference = next(iter(sets.values())).scorer.rules.reference.read(references)
    masks = {"Reference": np.where(reference.voxels == IGNORED, 0, reference.voxels)}
    for caption, own in sets.items():
        masks[caption] = own.scorer.rules.place(own.files(case), reference).voxels
    image = np.zeros_like(reference.voxels)
    if channel := min(scans, key=lambda name: modality_of(name) != "T1ce", default=None):
        with suppress(InputError, IndexError):
            scan = read_volumes(scans[channel].path)[scans[channel].volume or 0]
            image = on_grid(scan, reference.grid, channel, "its label", trust_voxel_order=True)
            masks = {channel: np.zeros_like(reference.voxels), **masks}
    image, pixel_mm = upright(image, reference.grid)
    masks = {caption: upright(mask, reference.grid)[0] for caption, mask in masks.items()}
    at = fullest_slice(next((mask for mask in masks.values() if mask.any()), masks["Reference"]))
    shown = np.any([image[at], *(mask[at] for mask in masks.values())], axis=0)
    view: tuple[int | slice, ...] = (
        (at, *bounding_box(shown[None], margin=3)[1:]) if image[at].any() else (at,)
    )
    return [(caption, draw_overlay(image[view], mask[view], pixel_mm)) for caption, mask in masks.items()]


def edge_weights(run: Run, row: Row, preprocessed: Path | None, cache: Cache) -> EdgeWeights | None:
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
    return EdgeWeights(row, fold, channels, np.array(weights)) if weights else None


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
