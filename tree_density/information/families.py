"""The interface through which a search asks for the information of a node with several parents."""

from collections.abc import Iterator, Sequence

import numpy as np

Family = tuple[int, tuple[int, ...]]
"""A child and its parents."""


class Scorer:
    """Scores families in batches. The index d, one past the last variable, stands for no variable."""

    count: float
    """The number of rows behind the scores, and infinity if they are exact."""
    breadth: int
    """How many candidate parents for each node it can afford."""
    is_symmetric: bool = True
    """Whether structures that state the same independences get the same total."""

    def __call__(self, families: Sequence[Family], candidates: np.ndarray) -> np.ndarray:
        """(2, families, slots): I(child; parents and candidate) for each of `candidates`, and its charge."""
        raise NotImplementedError

    def screen(self, families: Sequence[Family], size: int) -> np.ndarray:
        """(families, variables): scores that rank every variable as one more parent. They may be rough."""
        information, charge = self(families, np.tile(np.arange(size), (len(families), 1)))
        return information - charge


class MixedScorer(Scorer):
    """Sends the children that are `chosen` to one scorer, and the others to another."""

    is_symmetric = False

    def __init__(self, chosen: np.ndarray, for_chosen: Scorer, for_others: Scorer) -> None:
        self.chosen, self.scorers = chosen, (for_others, for_chosen)
        self.count, self.breadth = for_others.count, min(for_chosen.breadth, for_others.breadth)

    def __call__(self, families: Sequence[Family], candidates: np.ndarray) -> np.ndarray:
        result = np.empty((2, *candidates.shape))
        for scorer, chosen, selected in self._by_kind(families):
            result[:, chosen] = scorer(selected, candidates[chosen])
        return result

    def screen(self, families: Sequence[Family], size: int) -> np.ndarray:
        result = np.empty((len(families), size))
        for scorer, chosen, selected in self._by_kind(families):
            result[chosen] = scorer.screen(selected, size)
        return result

    def _by_kind(self, families: Sequence[Family]) -> Iterator[tuple[Scorer, np.ndarray, list[Family]]]:
        kinds = self.chosen[[child for child, _ in families]]
        for kind, scorer in enumerate(self.scorers):
            if len(chosen := np.flatnonzero(kinds == kind)):
                yield scorer, chosen, [families[i] for i in chosen.tolist()]


def as_arrays(families: Sequence[Family], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The children, and their parents padded with `size`."""
    width = max(len(parents) for _, parents in families)
    table = np.array([(child, *parents, *(size,) * (width - len(parents))) for child, parents in families])
    return table[:, 0], table[:, 1:]
