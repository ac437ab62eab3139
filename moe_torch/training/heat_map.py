"""A layer-by-expert picture of the load, in the terminal and as an image."""

import importlib.util
import math
import os
from collections.abc import Mapping

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor

Counts = Mapping[str, Tensor]  # Each layer's [E], by its name.

# Load is drawn as log2 of its ratio to the layer's mean, up to this far either side.
_OCTAVES = 2
# Shades keep the picture readable without colour, as in a log file.
_SHADES = "·░▒▓█"
_COLOURS = ("blue", "cyan", "white", "yellow", "red")


def print_heat_map(
    counts: Counts, console: Console | None = None, against: Counts | None = None
) -> None:
    """Print one row for each layer's ``counts[E]``, with one cell for each expert.

    A cell shows its share over the layer's mean, or over its share in ``against``.
    """
    console = Console() if console is None else console
    margin = max(len(name) for name in counts) + 1
    room = max(console.width - margin, 16)
    for name, row in counts.items():
        cell = max(1, min(4, room // len(row)))
        cells = [
            Text(" " * cell) if math.isnan(octaves) else _cell(round(octaves), cell)
            for octaves in _octaves(row, None if against is None else against[name]).tolist()
        ]
        for start in range(0, len(cells), room):
            label = (name if start == 0 else "").ljust(margin)
            console.print(Text.assemble(label, *cells[start : start + room]), soft_wrap=True)
    legend = Text(f"{_label(against)}:")
    for level in range(-_OCTAVES, _OCTAVES + 1):
        legend += Text.assemble("  ", _cell(level, 2), f" {2.0**level:g}")
    console.print(legend + Text("  (blank: idle)"), soft_wrap=True)


def save_heat_map(
    counts: Counts, path: str | os.PathLike[str], against: Counts | None = None
) -> None:
    """Draw the same as an image, in the format that the suffix of ``path`` names."""
    require_matplotlib()
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    rows = [
        _octaves(row, None if against is None else against[name]) for name, row in counts.items()
    ]
    grid = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=math.nan)
    figure = Figure(figsize=(9, 1.6 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = colormaps["RdBu_r"].with_extremes(bad="black")
    image = axes.imshow(grid.numpy(), colours, aspect="auto", vmin=-_OCTAVES, vmax=_OCTAVES)
    axes.set_yticks(range(len(rows)), list(counts), fontsize="small")
    axes.locator_params("x", integer=True)
    axes.set_xlabel("expert (black: idle)")
    levels = range(-_OCTAVES, _OCTAVES + 1)
    bar = figure.colorbar(image, label=_label(against))
    bar.set_ticks(levels, labels=[f"{2.0**level:g}" for level in levels])
    figure.savefig(path, dpi=120)


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("saving a heat map needs matplotlib: install the plot extra")


def _label(against: Counts | None) -> str:
    return "load over the mean" if against is None else "second load over the first"


def _octaves(counts: Tensor, against: Tensor | None) -> Tensor:
    """NaN for an expert that is idle, in both if there are two."""
    load = counts.cpu().double()
    ratio = load / load.mean()
    if against is None:
        return ratio.log2().clamp(-_OCTAVES, _OCTAVES).masked_fill(load == 0, math.nan)
    return (ratio * against.double().mean() / against.cpu()).log2().clamp(-_OCTAVES, _OCTAVES)


def _cell(level: int, width: int) -> Text:
    return Text(_SHADES[level + _OCTAVES] * width, _COLOURS[level + _OCTAVES])
