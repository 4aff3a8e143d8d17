r"""Sum-product on a forest whose nodes have finitely many states: levels, or points of a grid.

.. math:: m_i(x_{pa(i)}) = \sum_{x_i} \psi_i(x_{pa(i)}, x_i) \, \phi_i(x_i) \prod_{c \in ch(i)} m_c(x_i)

Max-product takes the maximum in place of the sum. Draws pass the same messages up, and then sample downwards.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..devices import exact_product
from ..randomness import uniform
from ..tensors import per_chunk
from .levels import Levels

IMPOSSIBLE = -1e30
"""Stands for the logarithm of zero, whose gradients would be NaN."""


class StateForest:
    """The unnormalised distribution exp(sum_i unary[i, s_i] + links[key[i], s_parent(i), s_i]), for each row.

    Args:
        unary: (nodes, states, rows).
        links: (keys, parent's states, states). Roots have none.
        key: (nodes,): each node's link. Nodes of one depth that share a link must be adjacent.
        by_products: Whether to sum by matrix products. They are faster, but lose terms that underflow.
    """

    def __init__(self, levels: Levels, unary: Tensor, links: Tensor, key: Tensor, by_products: bool) -> None:
        self.levels, self.unary, self.links, self.by_products = levels, unary, links, by_products
        self.key, self.keys = key, levels.split(key)
        self.is_shared = len(links) < len(key) - levels.sizes[0]

    @cached_property
    def _own_links(self) -> list[Tensor]:
        keys = torch.cat([self.keys[0][:0], *self.keys[1:]])
        return list(self.links.index_select(0, keys).split([0, *self.levels.sizes[1:]]))

    @cached_property
    def _matrices(self) -> list[Tensor]:
        return [self.links.exp()] if self.is_shared else [links.exp() for links in self._own_links]

    def _multiply(self, level: int, vectors: Tensor, transposed: bool = False) -> Tensor:
        if not self.is_shared:
            return exact_product(self._matrices[level].mT if transposed else self._matrices[level], vectors)
        # Nodes that share a link are laid side by side, so that each link is one product.
        keys, group, counts = self.keys[level].unique_consecutive(return_inverse=True, return_counts=True)
        place = torch.arange(len(group), device=group.device) - (counts.cumsum(0) - counts)[group]
        padded = vectors.new_zeros(len(keys), int(counts.max()), *vectors.mT.shape[1:])
        padded[group, place] = vectors.mT
        matrices = self._matrices[0][keys]
        products = exact_product(padded.flatten(1, 2), matrices if transposed else matrices.mT)
        return products.view_as(padded)[group, place].mT

    def _over_pairs(self, level: int, reduce: Callable[..., Tensor], below: Tensor, *others: Tensor) -> Tensor:
        """`reduce` of the (nodes, parent's states, states, rows) log-weights, a few nodes at a time."""
        step = per_chunk(below[0].numel() * below.shape[1], below.device, 1 << 21)
        links = self.keys[level] if self.is_shared else self._own_links[level]
        chunks = [
            reduce((self.links[link] if self.is_shared else link)[..., None] + sums[:, None], *rest)
            for link, sums, *rest in zip(*(tensor.split(step) for tensor in (links, below, *others)), strict=True)
        ]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    def _upward(self, message: Callable[[int, Tensor], Tensor]) -> tuple[list[Tensor], Tensor]:
        """Each level's log-likelihoods of what lies below, scaled to a peak of 0, and the logarithms of the scales."""
        below, peaks = [], []

        def rescale(sums: Tensor) -> Tensor:  # so that no chain is long enough to underflow
            peaks.append(sums.detach().amax(1, keepdim=True))
            below.append(sums - peaks[-1])
            return below[-1]

        rescale(self.levels.upward(self.unary, lambda level, sums: message(level, rescale(sums)))[0])
        return below[::-1], torch.cat(peaks[::-1])[:, 0]

    def _summed(self, level: int, below: Tensor) -> Tensor:
        if not self.by_products:
            return self._over_pairs(level, lambda pairs: pairs.logsumexp(2), below)
        return _floored(self._multiply(level, exp_or_zero(below))).log()

    @cached_property
    def _sums(self) -> tuple[list[Tensor], Tensor]:
        return self._upward(self._summed)

    def log_terms(self) -> Tensor:
        """(nodes, rows) terms. Those of each tree add up to the logarithm of its total weight."""
        below, peaks = self._sums
        roots = len(below[0])
        return self.levels.join([peaks[:roots] + below[0].logsumexp(1), peaks[roots:]])

    @property
    def below(self) -> list[Tensor]:
        """For each level, (nodes, states, rows): each state's log-weight from its own subtree, up to a constant."""
        return self._sums[0]

    def given(self, level: int, states: Tensor) -> Tensor:
        """A level's (nodes, rows, count, states) log-weights, given its parents' (nodes, rows, count) states."""
        return self.links[self.keys[level][:, None, None], states] + self.below[level].mT[:, :, None]

    def marginals(self) -> Tensor:
        """(nodes, states, rows) probabilities. They sum to less than 1 where products lost terms."""
        below = self.below

        def mix(pairs: Tensor, above: Tensor) -> Tensor:
            return (pairs.softmax(2) * above[:, :, None]).sum(1)

        def receive(level: int, above: Tensor) -> Tensor:
            if not self.by_products:
                return self._over_pairs(level, mix, below[level], above)
            weights = exp_or_zero(below[level])
            return weights * self._multiply(level, above / _floored(self._multiply(level, weights)), transposed=True)

        return self.levels.downward(below[0].softmax(1), receive)

    def sample(self, count: int) -> Tensor:
        """(nodes, rows, count) states."""
        roots = draw_states(self.below[0].mT, count)
        return self.levels.downward(roots, lambda level, states: draw_states(self.given(level, states), 1)[..., 0])

    def mode(self) -> Tensor:
        """(nodes, rows): the heaviest states of whole trees."""
        below = self._upward(lambda level, sums: self._over_pairs(level, lambda pairs: pairs.amax(2), sums))[0]
        steps = torch.arange(self.unary.shape[1]).to(self.unary)[:, None]

        def heaviest(weights: Tensor) -> Tensor:  # several times faster than argmax, which is not vectorised
            return weights.ge_(weights.amax(1, keepdim=True)).mul_(steps).amax(1).long()

        def receive(level: int, states: Tensor) -> Tensor:
            if self.is_shared:
                return self.links[self.keys[level][:, None], states].add_(below[level].mT).argmax(2)
            return heaviest(
                self._own_links[level].mT.gather(2, states[:, None].expand_as(below[level])).add_(below[level])
            )

        return self.levels.downward(heaviest(below[0].clone()), receive)


def draw_states(log_weights: Tensor, count: int) -> Tensor:
    """(..., count) indices along the last axis."""
    return states_at(log_weights, uniform(log_weights, *log_weights.shape[:-1], count))


def states_at(log_weights: Tensor, points: Tensor) -> Tensor:
    """The quantiles of those indices at (..., count) `points` in [0, 1)."""
    cumulative = exp_or_zero(log_weights - log_weights.amax(-1, keepdim=True)).cumsum(-1).contiguous()
    return torch.searchsorted(cumulative / cumulative[..., -1:], points, right=True)


def exp_or_zero(exponents: Tensor) -> Tensor:
    """`exp`, without its slow path for results that underflow."""
    least = -640.0 if exponents.dtype == torch.float64 else -60.0
    return torch.threshold(exponents.clamp(min=least - 1).exp(), 2.718281828**least, 0.0)


def _floored(sums: Tensor) -> Tensor:
    return sums.clamp(min=1e-250 if sums.dtype == torch.float64 else 1e-24)
