"""A scorer's answers, remembered, so that only a node whose parents changed is scored again."""

import numpy as np

from ..information.families import Family, Scorer
from ..structure import Structure


class Scores:
    """The information of families, and the gains from their candidate parents.

    Args:
        candidates: (variables, slots): each node's possible parents, from the most promising.
        arrow_charge: What each arrow pays, beyond its degrees of freedom.
    """

    def __init__(self, scorer: Scorer, candidates: np.ndarray, arrow_charge: float) -> None:
        self.scorer, self.candidates, self.arrow_charge = scorer, candidates, arrow_charge
        self._lasting = candidates[:, : candidates.shape[1] // 2].copy()
        self._values: dict[Family, tuple[float, float]] = {}
        self._gains: dict[Family, np.ndarray] = {}

    def _score(self, families: list[Family], slots: int) -> np.ndarray:
        """The net score of each family alone, and then with each of its first `slots` candidates."""
        candidates = self.candidates[[child for child, _ in families], :slots]
        information, charge = self.scorer(families, np.insert(candidates, 0, len(self.candidates), 1))
        count = np.array([len(parents) for _, parents in families])[:, None] + (np.arange(slots + 1) > 0)
        net = information - charge - self.arrow_charge * count
        self._values.update(
            zip(families, zip(information[:, 0].tolist(), net[:, 0].tolist(), strict=True), strict=True)
        )
        return net

    def values(self, families: list[Family]) -> np.ndarray:
        """(2, families): the information of each, and the same less its charge."""
        if missing := [family for family in families if family not in self._values]:
            self._score(missing, 0)
        return np.array([self._values[family] for family in families]).reshape(-1, 2).T

    def gains(self, families: list[Family]) -> np.ndarray:
        """(families, slots): what each of the child's candidates would add, net of its charge."""
        slots = self.candidates.shape[1]
        if missing := [family for family in families if family not in self._gains]:
            net = self._score(missing, slots)
            gains = np.where(np.isfinite(net[:, :1]), net[:, 1:] - np.nan_to_num(net[:, :1]), -np.inf)
            self._gains.update(zip(missing, gains, strict=True))
        return np.array([self._gains[family] for family in families]).reshape(len(families), slots)

    def totals(self, structure: Structure) -> np.ndarray:
        """The structure's weight, and the same less its charges."""
        return self.values(list(enumerate(structure.parents))).sum(1)

    def rescreen(self, parents: list[tuple[int, ...]], permitted: np.ndarray, max_parents: int) -> bool:
        """Replace half of the candidates by those that look best given `parents`, unless all fit already."""
        size, slots = self.candidates.shape
        families = [family for family in enumerate(parents) if len(family[1]) < max_parents]
        if slots == size - 1 or not families:
            return False
        nodes, count = np.array([child for child, _ in families]), slots - self._lasting.shape[1]
        promise = np.pad(self.scorer.screen(families, size), ((0, 0), (0, 1)))
        promise[~permitted[nodes]] = -np.inf
        np.put_along_axis(promise, self._lasting[nodes], -np.inf, 1)
        best = np.argpartition(promise, -count, axis=1)[:, -count:]
        self.candidates[nodes, -count:] = np.where(np.take_along_axis(promise, best, 1) > -np.inf, best, size)
        changed = set(nodes.tolist())
        self._gains = {family: gains for family, gains in self._gains.items() if family[0] not in changed}
        return True
