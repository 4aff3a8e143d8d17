"""Exact marginals of a forest of tables, all padded to K levels."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..devices import exact_product
from .contraction import Maps, contract, plan_contraction


class TableForest(NamedTuple):
    parent: np.ndarray
    """Each node's parent. A root is its own."""
    depth: np.ndarray
    tables: Tensor
    """(nodes, parent level, level) probabilities. Every row of a root's is the same."""

    def node_marginals(self) -> Tensor:
        """(nodes, K), in logarithmic depth."""

        def apply(maps: Maps, values: Tensor | None) -> Tensor:
            return maps[0][:, 0] if values is None else exact_product(values[:, None], maps[0])[:, 0]

        plan = plan_contraction(self.parent, self.depth)
        return contract(plan, (self.tables,), lambda outer, inner: (exact_product(inner[0], outer[0]),), apply)
