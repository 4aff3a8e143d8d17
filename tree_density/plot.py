"""Pictures of a model. Each function returns a matplotlib `Figure`, and shows names as plain text."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from .models.density import TreeDensity
from .structure import Structure

_DATA, _SAMPLES = "#1f6fb2", "#e07b1a"
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_EDGES = ListedColormap(colormaps["Blues"](np.linspace(0.35, 1, 128)))


class _Figure(Figure):
    """It shows itself in a notebook, without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _labels(names: Sequence[Any] | None, graph: Structure | None, size: int) -> list[str]:
    labels = map(str, names or (graph and graph.names) or range(size))
    return [label if len(label) <= 28 else f"{label[:27]}…" for label in labels]


def _rows(graph: Structure, weights: np.ndarray) -> tuple[np.ndarray, list[int], list[int]]:
    """Under each node's heaviest parent: its row in a drawing, that parent, and the nodes in depth-first order."""
    main = [max(own, key=lambda parent: weights[parent, node], default=-1) for node, own in enumerate(graph.parents)]
    children: dict[int, list[int]] = {node: [] for node in range(-1, len(graph))}
    for node, parent in enumerate(main):
        children[parent].append(node)
    order, stack = [], children[-1][::-1]
    while stack:
        order.append(node := stack.pop())
        stack += children[node][::-1]
    rows, leaves = np.zeros(len(graph)), [node for node in order if not children[node]]
    rows[leaves] = np.arange(len(leaves))
    for node in reversed(order):
        if children[node]:
            rows[node] = (rows[children[node][0]] + rows[children[node][-1]]) / 2
    return rows, main, order


def structure(graph: Structure, weights: Any = None, names: Sequence[Any] | None = None) -> Figure:
    """The graph from left to right, with each edge as thick and as dark as its entry in the matrix `weights`."""
    matrix = np.ones((len(graph),) * 2) if weights is None else _array(weights)
    labels, (rows, main, order) = _labels(names, graph, len(graph)), _rows(graph, matrix)
    depths = np.zeros(len(graph), dtype=int)
    for node in order:
        depths[node] = 0 if main[node] < 0 else depths[main[node]] + 1
    is_small = len(graph) <= 30
    points, pitch = (10, 0.5) if is_small else (7, 0.16)
    widths = np.zeros(depths.max() + 1)
    np.maximum.at(widths, depths, [len(label) * points / 115 + 0.1 for label in labels])
    starts = np.cumsum(widths + (0.85 if is_small else 0.4))
    x, y = np.append(0, starts)[depths], -rows * pitch
    width, height = starts[-1], (rows.max() + 1) * pitch + 0.3
    shrink = min(1, 120 / max(width, height))
    figure = _Figure(figsize=(max(4, width * shrink), height * shrink + 0.7))
    bottom = 0.7 / figure.get_figheight()
    axes = figure.add_axes(
        (0, bottom, 1, 1 - bottom),
        xlim=(-0.2, max(4, width) - 0.2),
        ylim=(y.min() - pitch / 2 - 0.15, pitch / 2 + 0.15),
    )
    axes.axis("off")
    box = {
        "boxstyle": f"round,pad={0.35 if is_small else 0.15}",
        "facecolor": "#f3f6fa",
        "edgecolor": "#9aa7b5",
        "linewidth": 0.6,
    }
    for node, label in enumerate(labels):
        axes.text(x[node], y[node], label, va="center", fontsize=points * shrink, bbox=box, zorder=3, **_PLAIN)
    shade = Normalize(0, max([1e-9, *(matrix[edge] for edge in graph.edges)]))
    for parent, child in graph.edges:
        start, end = (x[parent] + len(labels[parent]) * points / 130, y[parent]), (x[child] - 0.05, y[child])
        share, is_main = float(shade(matrix[parent, child])), parent == main[child]
        style: dict[str, Any] = {
            "color": _EDGES(share),
            "linewidth": (0.5 + (3 if is_small else 1.8) * share) * shrink,
            "alpha": 1 if is_main else 0.35,
        }
        bend = f"arc3,rad={0 if is_main else 0.2}"
        axes.add_patch(
            FancyArrowPatch(start, end, arrowstyle="-|>", mutation_scale=points, connectionstyle=bend, **style)
        )
        if is_small and is_main and weights is not None:
            middle = 0.4 * np.array(start) + 0.6 * np.array(end)
            patch = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
            axes.text(
                middle[0], middle[1], f"{matrix[parent, child]:.2f}", ha="center", va="center", fontsize=7.5, bbox=patch
            )
    if weights is not None and graph.edges:
        bar = figure.add_axes((0.3 / figure.get_figwidth(), 0.75 * bottom, 2.5 / figure.get_figwidth(), 0.12 * bottom))
        figure.colorbar(ScalarMappable(shade, _EDGES), bar, orientation="horizontal").set_label(
            "mutual information (nats)", size=8
        )
        bar.tick_params(labelsize=7)
    return figure


def information(matrix: Any, names: Sequence[Any] | None = None, graph: Structure | None = None) -> Figure:
    """The matrix. With a `graph`, its neighbours lie together, and its edges are marked."""
    matrix = _array(matrix)
    order = list(range(len(matrix))) if graph is None else _rows(graph, matrix)[2]
    labels, side = _labels(names, graph, len(matrix)), float(np.clip(2 + 0.11 * len(matrix), 5, 24))
    figure = _Figure(figsize=(side + 1.2, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(matrix[np.ix_(order, order)], cmap="Blues", vmin=0),
        label="mutual information (nats)",
        shrink=min(0.8, 4 / side),
    )
    ticks = range(0, len(order), 1 + len(order) // 220)
    shown, size = [labels[order[tick]] for tick in ticks], 9 if len(order) <= 25 else 6
    axes.set_xticks(ticks, shown, rotation=90, fontsize=size, **_PLAIN)
    axes.set_yticks(ticks, shown, fontsize=size, **_PLAIN)
    if graph is not None and graph.edges:
        parents, children = np.argsort(order)[np.array(graph.edges).T]
        axes.scatter(children, parents, s=2 * size, color=_SAMPLES, linewidths=0)
        axes.set_title("dots: edges, from the row to the column", fontsize=9)
    return figure


def training(model: TreeDensity) -> Figure:
    """What gradient training gained on the held-out rows, step by step."""
    figure = _Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out gain over the start (nats a row)")
    if model.history:
        axes.plot(*zip(*model.history, strict=True), color=_DATA, marker=".")
        axes.grid(alpha=0.3)
    else:
        axes.text(0.5, 0.5, "fitted in closed form, with no gradient steps", ha="center", transform=axes.transAxes)
    return figure


def samples(
    data: Sequence[Any],
    draws: Sequence[Any],
    names: Sequence[Any] | None = None,
    levels: Mapping[int, Sequence[str]] | None = None,
    graph: Structure | None = None,
    weights: Any = None,
) -> Figure:
    """Up to 12 columns of `data` and of `draws`, which both list columns, and then the 4 heaviest edges."""
    columns = [
        (_array(real).astype(float), _array(drawn).astype(float)) for real, drawn in zip(data, draws, strict=True)
    ]
    labels, levels = _labels(names, graph, len(columns)), levels or {}
    edges = (
        [] if graph is None else sorted(graph.edges, key=lambda edge: 0 if weights is None else -float(weights[edge]))
    )
    edges = sorted(edges, key=lambda edge: edge[0] in levels and edge[1] in levels)[:4]
    shown = min(12, len(columns))
    rows = -(-shown // 4) + bool(edges)
    figure = _Figure(figsize=(12, 2.6 * rows + 0.3), layout="constrained")
    for place in range(shown):
        axes = figure.add_subplot(rows, 4, place + 1, yticks=[])
        bins = _bins(np.concatenate(columns[place]))
        for own, colour, label in zip(columns[place], (_DATA, _SAMPLES), ("data", "samples"), strict=True):
            axes.hist(
                own[~np.isnan(own)],
                bins,
                density=True,
                color=colour,
                alpha=0.5,
                label=label,
                rwidth=0.8 if place in levels else 1,
            )
        _name_axis(axes, "x", labels[place], levels.get(place))
    generator = np.random.default_rng(0)
    for number, edge in enumerate(edges):
        axes = figure.add_subplot(rows, 4, 4 * rows - 3 + number)
        for side, colour in enumerate((_DATA, _SAMPLES)):
            chosen = generator.permutation(len(columns[0][side]))[:600]
            x, y = (
                columns[node][side][chosen]
                + (node in levels) * (generator.uniform(0, 0.3, len(chosen)) - 0.32 * (1 - side))
                for node in edge
            )
            axes.scatter(x, y, s=6, color=colour, alpha=0.45, linewidths=0)
        for axis, node in zip("xy", edge, strict=True):
            _name_axis(axes, axis, labels[node], levels.get(node))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _bins(values: np.ndarray) -> list[float]:
    """About 30, each of a whole number of steps if the values lie on a grid."""
    low, high = np.nanquantile(values, [0.002, 0.998], method="nearest")
    step = np.diff(np.unique(values[(values >= low) & (values <= high)])).min(initial=high - low) or 1.0
    width = step * np.ceil((high - low + step) / step / 30 - 1e-6) if high - low > 45 * step else step
    return (np.arange(low, high + 1.5 * width, width) - step / 2).tolist()


def _name_axis(axes: Axes, which: str, name: str, levels: Sequence[str] | None) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_label_text(name, fontsize=9, **_PLAIN)
    axis.set_tick_params(labelsize=7)
    if levels is not None:
        ticks = range(0, len(levels), 1 + len(levels) // 17)
        rotation = 90 * (which == "x" and sum(map(len, levels)) > 32)
        axis.set_ticks(ticks, [levels[tick][:16] for tick in ticks], rotation=rotation, **_PLAIN)
