"""Which factor holds each node, and the order in which nodes can be drawn."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..domain import Domain, Domains
from ..inference.affine import AffineSweep
from ..inference.contraction import Plan, plan_contraction
from ..schema import Schema
from ..structure import Structure


class Level(NamedTuple):
    """The nodes of one depth."""

    sources: list[int]
    """The earlier levels that hold their parents."""
    steps: list[tuple[int, int]]
    """Which run of which factor draws them, as (factor, run)."""


class Schedule(NamedTuple):
    levels: list[Level]
    runs: list[list[int]]
    """For each factor, how many of its nodes lie at each depth that it has."""
    links: list[np.ndarray]
    """For each factor, its parents' places among their level's sources, which follow a row of zeros."""
    position: np.ndarray
    """Each node's place in the order of drawing."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A structure's nodes in groups, one for each factor, and in order of depth within a group."""

    structure: Structure
    schema: Schema
    context_size: int
    groups: list[np.ndarray]
    parents: list[np.ndarray]
    """For each group, (nodes, slots): continuous parents, then discrete ones. An empty slot holds d."""
    components: int = 1

    @cached_property
    def homes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's group, and its place there."""
        position = np.concatenate(self.groups).argsort()
        group = np.repeat(np.arange(len(self.groups)), list(map(len, self.groups)))
        return group[position], np.concatenate([np.arange(len(nodes)) for nodes in self.groups])[position]

    @cached_property
    def domains(self) -> list[Domains]:
        """For each group, on the CPU."""
        return [self.schema.domains_of(nodes.tolist(), "cpu") for nodes in self.groups]

    @cached_property
    def number_domains(self) -> Domains | None:
        """For each variable, on the CPU, if a continuous one has any. Queries sum over a discrete one's codes."""
        pairs = zip(self.schema.domains, self.schema.levels, strict=False)
        domains = [None if levels else domain for domain, levels in pairs]
        return Domains.of([domain or Domain() for domain in domains], "cpu") if any(domains) else None

    def slots_of(self, node: int) -> list[int]:
        group, place = self.homes
        return self.parents[group[node]][place[node]].tolist()

    @cached_property
    def forest(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's only parent, or itself if it has none, and its depth."""
        parent = [parents[0] if parents else node for node, parents in enumerate(self.structure.parents)]
        return np.array(parent), np.array(self.structure.depths)

    @cached_property
    def edges_by_depth(self) -> list[np.ndarray]:
        """(2, edges) parents and children, for each depth of the children, from the deepest."""
        edges = np.array(self.structure.edges, dtype=np.int64).reshape(-1, 2).T
        depth = np.array(self.structure.depths)[edges[1]]
        return np.split(edges[:, depth.argsort()], np.bincount(depth).cumsum()[:-1], 1)[:0:-1]

    @cached_property
    def colours(self) -> np.ndarray:
        """A number for each node, which no other member of any of its families has."""
        import networkx as nx

        colour = nx.greedy_color(nx.moral_graph(Structure(self.structure.parents).to_networkx()))
        return np.array([colour[node] for node in range(len(self.structure))])

    def _forest(self) -> tuple[np.ndarray, np.ndarray]:
        """`forest`, numbered as in the one factor that holds it."""
        (nodes,), (parent, depth) = self.groups, self.forest
        return self.homes[1][parent[nodes]], depth[nodes]

    @cached_property
    def contraction(self) -> Plan:
        return plan_contraction(*self._forest())

    @cached_property
    def affine_sweep(self) -> AffineSweep:
        return AffineSweep(*self._forest())

    @cached_property
    def schedule(self) -> Schedule:
        """A level reads only the levels that it needs, so that deep trees stay linear under autograd."""
        size = len(self.structure)
        depth = np.array([*self.structure.depths, -1])  # the row of zeros is a level before the first
        drawn = np.concatenate(self.groups)
        drawn = drawn[np.argsort(depth[drawn], kind="stable")]
        position = np.append(drawn.argsort(), -1)
        widths = np.bincount(depth + 1)
        place = position + 1 - (np.cumsum(widths) - widths)[depth + 1]

        # Number each (level, source level) pair, and lay each level's sources end to end.
        base = len(widths)
        pairs = [
            depth[nodes, None] * base + depth[parents] + 1
            for nodes, parents in zip(self.groups, self.parents, strict=True)
        ]
        needed = np.unique(np.concatenate([np.arange(base - 1) * base, *(pair.ravel() for pair in pairs)]))
        level, source = np.divmod(needed, base)
        start = np.cumsum(widths[source]) - widths[source]
        start -= start[source == 0][level]
        links = [
            start[needed.searchsorted(pair)] + place[parents] for pair, parents in zip(pairs, self.parents, strict=True)
        ]

        levels = [Level([], []) for _ in range(base - 1)]
        for reader, read in zip(level[source > 0].tolist(), source[source > 0].tolist(), strict=True):
            levels[reader].sources.append(read - 1)
        runs = []
        for factor, nodes in enumerate(self.groups):
            depths, counts = np.unique(depth[nodes], return_counts=True)
            runs.append(counts.tolist())
            for run, reader in enumerate(depths.tolist()):
                levels[reader].steps.append((factor, run))
        return Schedule(levels, runs, links, position[:size])
