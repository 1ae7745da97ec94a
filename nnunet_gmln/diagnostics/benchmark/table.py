"""The benchmark's figures as rows of text, each beside its ratio to stock nnU-Net."""

from collections.abc import Iterator, Mapping
from typing import Any

_ROWS = (  # key, title, unit
    ("parameters", "parameters (M)", 1e6),
    ("multiply_accumulates", "multiply-accumulates a tile, as run (G)", 1e9),
    ("step_seconds", "step (ms)", 1e-3),
    ("batch_seconds", "batch from the loader alone (ms)", 1e-3),
    ("epoch_seconds", "epoch, with the pause after it (s)", 1),
    ("cold_start_seconds", "start to the end of epoch 0 (s)", 1),
    ("peak_memory_bytes", "peak training memory (GiB)", 2**30),
    ("tile_seconds", "tile (ms)", 1e-3),
    ("stock_predict_case_seconds", "nnUNetv2_predict: each further case (s)", 1),
    ("stock_predict_first_case_seconds", "nnUNetv2_predict: start to first mask (s)", 1),
    ("stock_predict_command_seconds", "nnUNetv2_predict: whole command (s)", 1),
    ("our_predict_case_seconds", "nnunet-gmln predict: each further case (s)", 1),
    ("our_predict_first_case_seconds", "nnunet-gmln predict: start to first mask (s)", 1),
    ("our_predict_command_seconds", "nnunet-gmln predict: whole command (s)", 1),
)


def table_rows(results: Mapping[str, Mapping[str, float]]) -> Iterator[list[str]]:
    """The first contender is the baseline, and its `nnUNetv2_predict` is that of both commands."""
    baseline = next(iter(results.values()))
    for key, title, unit in _ROWS:
        stock = baseline.get(key.replace("our_", "stock_"))
        if stock is not None:
            cells = [
                _cell(figures[key], stock, unit) if key in figures else "" for figures in results.values()
            ]
            yield [title, *cells]


def as_markdown(measured: Mapping[str, Any]) -> str:
    """All that a bug report needs. It names no folder and no case."""
    machine, setup, results = measured["machine"], measured["setup"], measured["results"]
    header = ["(stock / this)", *results]
    rows = [header, ["---", *["--:"] * len(results)], *table_rows(results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    facts = [
        f"Device: {machine['device']}. CPU: {machine['cpu']}. Memory: {machine['memory_bytes'] / 2**30:.0f} GiB.",
        f"System: {machine['platform']}. {_listed(machine['versions'] | machine['environment'])}.",
        f"Setup: {_listed({key: value for key, value in setup.items() if key not in ('dataset', 'trainers')})}.",
        *(f"{name}: {line}" for name, figures in results.items() for line in figures["paths"]),
    ]
    lines = (" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join([*(f"- {fact}" for fact in facts), "", *(f"| {line} |" for line in lines)])


def _listed(facts: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def _cell(value: float, stock: float, unit: float) -> str:
    text = f"{value / unit:,.{2 if value < 100 * unit else 0}f}"
    return text if value == stock or value <= 0 else f"{text} ({stock / value:.1f}x)"
