"""Adding arrows (Williamson, 2000), with removals and reversals to mend early mistakes."""

import math
import time
from collections.abc import Iterable

import numpy as np

from ..schema import Schema
from ..structure import Edge, Structure
from .constraints import Constraints, complexity, family_complexity
from .equivalence import random_equivalent
from .scores import Scores

_TINY = 1e-9  # nats: a smaller gain is rounding
AFFORDABLE = 512  # the most variables for which dropped arrows are regrown, and the search goes in stages
_MAX_PASSES = 8
_MAX_SCREENINGS = 4
_MAX_RESTARTS = 24


class Search:
    """One structure under change. It is always acyclic, and within the constraints, so it can stop at any time."""

    def __init__(
        self, scores: Scores, schema: Schema, constraints: Constraints, start: Structure, deadline: float = math.inf
    ) -> None:
        self.deadline = deadline
        self.scores, self.schema, self.constraints = scores, schema, constraints
        self.size, self.required = len(start), set(constraints.required)
        self.uncounted = np.bincount([child for _, child in schema.arrows], minlength=self.size).tolist()
        self.permitted = np.pad(constraints.permitted(self.size), (0, 1))  # the last stands for no candidate
        self.spent = complexity(start, schema) if constraints.max_complexity is not None else 0
        self._move_to(start.parents)

    @property
    def structure(self) -> Structure:
        return Structure(self.parents)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def _move_to(self, parents: Iterable[tuple[int, ...]]) -> None:
        """Take these parents, and make a row of bits for each node: itself, and everything below it."""
        self.parents = list(parents)
        below = [1 << node for node in range(self.size)]
        for node in reversed(self.structure.order):
            for parent in self.parents[node]:
                below[parent] |= below[node]
        width = self.size // 64 * 8 + 8
        data = bytearray().join(bits.to_bytes(width, "little") for bits in below)
        self.below = np.frombuffer(data, np.uint8).reshape(self.size, width)

    def _reaches(self, node: int | np.ndarray, other: int | np.ndarray) -> np.ndarray:
        return (self.below[node, other >> 3] >> (other & 7)) & 1 > 0

    def _link(self, parent: int, child: int) -> None:
        self.parents[child] = tuple(sorted((*self.parents[child], parent)))
        if not self._reaches(parent, child):
            words = self.below.view(np.uint64)
            words[np.flatnonzero(self.below[:, parent >> 3] & (1 << (parent & 7)))] |= words[child]

    def _unlink(self, parent: int, child: int) -> None:
        # Until they are found again, the descendants are too many, which is safe.
        self.parents[child] = _without(self.parents[child], parent)

    def _has_room(self, node: int, max_parents: int) -> bool:
        return len(self.parents[node]) - self.uncounted[node] < max_parents

    def try_add(self, parent: int, child: int) -> bool:
        parents, limits = self.parents[child], self.constraints
        if parent in parents or not self.permitted[child, parent] or self._reaches(child, parent):
            return False
        cost = 0
        if limits.max_complexity is not None:
            cost = family_complexity(self.schema, child, (*parents, parent)) - family_complexity(
                self.schema, child, parents
            )
            if self.spent + cost > limits.max_complexity:
                return False
        if limits.allow is not None and not limits.allow(self.structure, parent, child):
            return False
        self.spent += cost
        self._link(parent, child)
        return True

    def add_all(self, arrows: Iterable[Edge], max_parents: int) -> None:
        for parent, child in arrows:
            if self._has_room(child, max_parents):
                self.try_add(parent, child)

    def open_gains(self, nodes: np.ndarray, max_parents: int) -> np.ndarray:
        """(nodes, slots): the gain of each candidate arrow, and -inf if it plainly cannot be added."""
        candidates = self.scores.candidates[nodes]
        families = [(node, self.parents[node]) for node in nodes.tolist()]
        has_room = np.array([self._has_room(node, max_parents) for node, _ in families], dtype=bool)
        gains = np.full(candidates.shape, -np.inf)
        gains[has_room] = self.scores.gains([family for family in families if self._has_room(family[0], max_parents)])
        is_open = self.permitted[nodes[:, None], candidates] & ~self._reaches(nodes[:, None], candidates)
        return np.where(is_open, gains, -np.inf)

    def grow(self, max_parents: int) -> None:
        """Keep adding the heaviest arrows, in rounds so that the changed nodes are scored in one batch."""
        # A budget or a predicate makes the order matter, so then a round takes only the very heaviest.
        band = 0.5 if self.constraints.is_local else 1.0
        candidates, everything = self.scores.candidates, np.arange(self.size)
        while not self.is_late:
            gains, before = self.open_gains(everything, max_parents), self.parents.copy()
            while not self.is_late and (top := (best := gains.max(1)).max()) > _TINY:
                ready = np.flatnonzero(best >= max(band * top, _TINY))
                changed = []
                for child in ready[np.argsort(-best[ready], kind="stable")].tolist():
                    offers = gains[child]
                    while not self.is_late and offers[slot := offers.argmax()] >= max(band * top, _TINY):
                        if self.try_add(int(candidates[child, slot]), child):
                            changed.append(child)
                            break
                        offers[slot] = offers[self._reaches(child, candidates[child])] = -np.inf
                gains[changed] = self.open_gains(np.array(changed, dtype=np.int64), max_parents)
            if self.constraints.allow is None or self.parents == before:  # a refusal may no longer hold
                return

    def _removals(self) -> tuple[list[Edge], np.ndarray]:
        """The arrows that are not required, and the gain from removing each."""
        arrows = [(parent, child) for child, parents in enumerate(self.parents) for parent in parents]
        arrows = [arrow for arrow in arrows if arrow not in self.required]
        net = self.scores.values(list(enumerate(self.parents)))[1][[child for _, child in arrows]]
        without = self.scores.values([(child, _without(self.parents[child], parent)) for parent, child in arrows])[1]
        with np.errstate(invalid="ignore"):  # a family that is too large to score has no finite value
            return arrows, np.nan_to_num(without - net, nan=0, posinf=0, neginf=0)

    def mend(self, max_parents: int) -> bool:
        """Remove or reverse the arrows for which that gains, and say whether there were any."""
        arrows, removal = self._removals()
        if not arrows:
            return False
        parents, children = np.array(arrows).T
        nodes = [node for node in range(self.size) if self._has_room(node, max_parents)]
        gains = np.full(self.scores.candidates.shape, -np.inf)
        gains[nodes] = self.scores.gains([(node, self.parents[node]) for node in nodes])
        is_slot = (self.scores.candidates[parents] == children[:, None]) & self.permitted[parents, children, None]
        reversal = removal + np.where(is_slot, gains[parents], -np.inf).max(1)
        moves = np.concatenate([removal, reversal])
        touched: set[int] = set()
        for move in np.argsort(-moves, kind="stable")[: (moves > _TINY).sum()].tolist():
            parent, child = arrows[move % len(arrows)]
            if parent in touched or child in touched:
                continue
            if move < len(arrows):
                self._unlink(parent, child)
                touched.add(child)
            elif not any(self._reaches(parent, other) for other in self.parents[child] if other != parent):
                self._unlink(parent, child)
                self._link(child, parent)
                touched.update((parent, child))
        if touched:
            self._move_to(self.parents)
        return bool(touched)

    def climb(self, max_parents: int) -> float:
        """Reach a structure that no single change improves, and return its weight less its charges."""
        self.grow(max_parents)
        for _ in range(_MAX_PASSES if self.constraints.is_local else 0):
            if self.is_late or not self.mend(max_parents):
                break
            self.grow(max_parents)
        return float(self.scores.values(list(enumerate(self.parents)))[1].sum())

    def explore(self, max_parents: int, random: np.random.Generator) -> None:
        """Climb, and then climb again from equivalent structures, from which other changes are open."""
        best, best_parents, stalls = self.climb(max_parents), self.parents.copy(), 0
        patience = int(np.clip(200 / self.size, 2, 20))  # small graphs are cheap, and get fewer chances a try
        for _ in range(_MAX_SCREENINGS):
            if self.is_late or not self.scores.rescreen(self.parents, self.permitted, max_parents):
                break
            before, best, best_parents = best, self.climb(max_parents), self.parents.copy()
            if best < before + 0.01 * abs(before):
                break
        # Without symmetry, redirecting a large graph loses more in some places than it gains in others.
        is_promising = self.constraints.order is None and (self.scores.scorer.is_symmetric or self.size <= 32)
        for _ in range(_MAX_RESTARTS if is_promising else 0):
            if self.is_late:
                break
            self._move_to(best_parents)
            if stalls % 2 and self.size <= AFFORDABLE:
                self._drop_weak_arrows(random)
            self._move_to(random_equivalent(self.structure, random, self._may_reverse).parents)
            self.mend(max_parents)
            score = self.climb(max_parents)
            stalls = 0 if score > best + 1e-4 * abs(best) else stalls + 1
            if score > best + _TINY:
                best, best_parents = score, self.parents.copy()
            if stalls == patience:
                break
        self._move_to(best_parents)

    def is_settled(self, max_parents: int) -> bool:
        """Whether raising the limit to `max_parents` opens no arrow that gains."""
        return bool(self.open_gains(np.arange(self.size), max_parents).max() <= _TINY)

    def _drop_weak_arrows(self, random: np.random.Generator) -> None:
        """A weak arrow into a node fixes the direction of the strong ones."""
        arrows, removal = self._removals()
        count = 1 + int(random.random() * len(arrows) / 4)
        for move in np.argsort(-removal * random.random(len(arrows)))[:count].tolist():
            self._unlink(*arrows[move])

    def _may_reverse(self, parent: int, child: int) -> bool:
        return bool(self.permitted[parent, child]) and (parent, child) not in self.required


def _without(parents: tuple[int, ...], parent: int) -> tuple[int, ...]:
    place = parents.index(parent)
    return parents[:place] + parents[place + 1 :]
