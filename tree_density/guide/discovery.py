"""Finding hubs and a tree from the posterior's curvature, with no dense matrix."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor

from ..randomness import generator
from ..structure import Structure
from ..tensors import index, spans
from .potential import Curvature

SMALL = 64
"""With at most this many latents, every one is a hub."""
_COLUMN_BY_COLUMN = 4096
_NEIGHBOURS = 24
_BUCKETS, _DEALS = 16, 6


class Skeleton(NamedTuple):
    """Hubs, which are parents of everything after them, and the arrows among the other latents."""

    hubs: np.ndarray
    arrows: Structure
    """On all the latents. A hub has none."""

    @classmethod
    def of(cls, structure: Structure) -> "Skeleton":
        """The same graph: its hubs are the leading nodes that are parents of all the later ones."""
        children = np.bincount(
            [parent for parents in structure.parents for parent in parents], minlength=len(structure)
        )
        order = np.array(structure.order)
        hubs = order[np.cumprod(children[order] == np.arange(len(order))[::-1]) > 0]
        known = set(hubs.tolist())
        return cls(hubs, Structure([tuple(p for p in parents if p not in known) for parents in structure.parents]))

    def structure(self, names: list[str]) -> Structure:
        hubs = self.hubs.tolist()
        earlier = {hub: hubs[:place] for place, hub in enumerate(hubs)}
        parents = [
            tuple(sorted((*earlier.get(node, hubs), *arrows))) for node, arrows in enumerate(self.arrows.parents)
        ]
        return Structure(parents, names)


def discover(curvature: Curvature, precedence: np.ndarray, is_rough: bool) -> Skeleton:
    """Take out as hubs the latents whose links no tree can hold. Hubs are ordered by `precedence`.

    A rough search takes the fewest products, at the risk of missing links where the Hessian is dense.
    """
    size = len(precedence)
    if size <= SMALL:
        return Skeleton(precedence.argsort(kind="stable"), Structure([()] * size))
    budget = int(np.clip(20_000 // size, 6, SMALL))
    by_columns = size <= (3 * _BUCKETS * _DEALS if is_rough else _COLUMN_BY_COLUMN)
    if by_columns:
        hubs, (rows, columns, values) = np.zeros(0, np.int64), _largest_entries(curvature)
    else:
        hubs = _dense_rows(curvature, budget)
        rows, columns, values = _sparse_entries(curvature, hubs)
    on_diagonal = rows == columns
    diagonal = curvature.unit.cpu().numpy() ** -2
    diagonal[rows[on_diagonal]] = np.abs(values[on_diagonal]) + 1e-6 * diagonal[rows[on_diagonal]]
    pairs, first = np.unique(np.minimum(rows, columns) * size + np.maximum(rows, columns), return_index=True)
    a, b = np.divmod(pairs, size)
    weights = (values[first] ** 2 / (diagonal[a] * diagonal[b])).clip(max=1) * (a != b)  # partial correlation^2
    # A latent that touches a large share of the others matters even if each link is faint.
    touched = np.bincount(np.concatenate([a, b]), np.tile(weights > 1e-12, 2), size)
    widest = np.argsort(-touched, kind="stable")[:budget]
    if by_columns:
        hubs = widest[touched[widest] > size / 2]
    while True:
        kept = (weights > 1e-12) & ~np.isin(a, hubs) & ~np.isin(b, hubs)
        a, b, weights = a[kept], b[kept], weights[kept]
        tree = _heaviest_forest(a, b, weights, size)
        left = np.where(np.isin(a * size + b, tree[:, 0] * size + tree[:, 1]), 0, weights)
        load, degree = (np.bincount(a, strength, size) + np.bincount(b, strength, size) for strength in (left, weights))
        # A hub costs two parameters for every latent, so it must account for enough of what is left out.
        # Among those that do, one with many strong links is the likelier cause.
        load = load * (load > 1e-4 * size) * degree**0.5
        if len(hubs) >= budget or not load.any():
            break
        best = np.argsort(-load, kind="stable")[: min(1 + len(hubs) // 8, budget - len(hubs))]
        hubs = np.concatenate([hubs, best[load[best] > 0]])
    hubs = np.sort(hubs)
    return Skeleton(hubs[precedence[hubs].argsort(kind="stable")], Structure.from_forest(tree.tolist(), size))


def _heaviest_forest(a: np.ndarray, b: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """(edges, 2), with the smaller end first."""
    graph = csr_array((-weights, (a.astype(np.int32), b.astype(np.int32))), shape=(size, size))
    return np.sort(np.column_stack(minimum_spanning_tree(graph).nonzero()), 1).astype(np.int64)


def _on_host(entries: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[np.ndarray, ...]:
    return tuple(torch.cat(field).cpu().numpy() for field in zip(*entries, strict=True))


def _largest_entries(curvature: Curvature) -> tuple[np.ndarray, ...]:
    """The rows, columns and values of the diagonal, and of each column's largest other entries."""
    unit, entries = curvature.unit, []
    everything = torch.arange(len(unit), device=unit.device)
    for span in spans(len(unit), 128):
        is_diagonal = everything[:, None] == everything[span]
        block = curvature @ is_diagonal.to(unit)
        rows = (block * unit[:, None]).abs().masked_fill(is_diagonal, torch.inf).topk(_NEIGHBOURS, 0).indices
        entries.append((rows.flatten(), everything[span].repeat(_NEIGHBOURS), block.gather(0, rows).flatten()))
    return _on_host(entries)


def _dense_rows(curvature: Curvature, budget: int) -> np.ndarray:
    """The latents that answer many probes of only a few random others."""
    unit = curvature.unit
    probes = unit.new_zeros(len(unit), 24).scatter_(
        0, torch.randint(len(unit), (8, 24), device=unit.device, generator=generator(unit.device)), 1.0
    )
    answers, rows = (curvature @ (probes * unit[:, None]) != 0).sum(1).topk(budget)
    return rows[answers >= 6].cpu().numpy()


def _sparse_entries(curvature: Curvature, hubs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Deal the other latents into buckets, and take three products for each.

    Where a row has one neighbour in the bucket, the ratio of the first two products is that
    neighbour's place, and the third confirms it.
    """
    unit, entries = curvature.unit, []
    others = index(np.setdiff1d(np.arange(len(unit)), hubs), unit.device)
    for _ in range(_DEALS):
        for members in others[torch.randperm(len(others), device=unit.device, generator=generator(unit.device))].chunk(
            _BUCKETS
        ):
            marks = unit.new_ones(len(members), 3)
            marks[:, 1] = torch.arange(len(members), device=unit.device)
            marks[:, 2].uniform_(1, 2, generator=generator(unit.device))
            probes = unit.new_zeros(len(unit), 3).index_copy_(0, members, marks * unit[members, None])
            plain, placed, marked = (curvature @ probes).unbind(1)
            (rows,) = plain.nonzero(as_tuple=True)
            ratio = placed[rows] / plain[rows]
            place = ratio.round().clamp(0, len(members) - 1).long()
            is_alone = ((ratio - place).abs() < 0.2) & ((marked[rows] / plain[rows] - marks[place, 2]).abs() < 1e-3)
            rows, columns = rows[is_alone], members[place[is_alone]]
            entries.append((rows, columns, plain[rows] / unit[columns]))
    a, b, values = _on_host(entries)
    pairs = np.minimum(a, b) * len(unit) + np.maximum(a, b)
    _, first, sightings = np.unique(pairs, return_index=True, return_counts=True)
    kept = first[(sightings > 1) | (a == b)[first]]  # a collision can pass the check, but not twice
    return a[kept], b[kept], values[kept]
