"""Mutual information under Gaussian assumptions, from second moments."""

import torch
from torch import Tensor

from ..data.rows import Rows
from ..devices import product_dtype
from ..tensors import per_chunk, spans
from .counts import Indicators, PairCounts, set_symmetric
from .gram import add_products, mirrored


def gaussian_information(correlation: Tensor) -> Tensor:
    r"""Mutual information of Gaussian pairs, :math:`-\frac12 \log(1 - \rho^2)`, in nats."""
    # A duplicated column has rho = 1; the floor keeps its edge the heaviest, and finite.
    unexplained = (1 - correlation.square()).clamp(min=torch.finfo(correlation.dtype).eps)
    return unexplained.log().mul(-0.5)


def pairwise_correlation(rows: Rows) -> tuple[Tensor, Tensor]:
    """The correlations of the continuous columns over the rows that hold both cells, and the number of those."""
    continuous = rows.schema.continuous
    low, high = (
        rows.values.new_tensor(bound[continuous], dtype=torch.float64)
        for bound in (rows.summary.low, rows.summary.high)
    )
    centre = rows.sample(255).columns(continuous).double().nanmedian(0).values
    centre, span = centre.where(~centre.isnan(), low), (high - low).where(high > low, 1)
    count, sums, squares, products = low.new_zeros(4, len(low), len(low))
    for chunk in rows.chunks(per_chunk(len(low), rows.device, least=1024)):
        z = (chunk.columns(continuous) - centre).div_(span)
        present, z = (~z.isnan()).double(), z.nan_to_num_(0)
        weighted = present if chunk.weights is None else present * chunk.weights[:, None]
        add_products(count, present, chunk.weights)
        add_products(products, z, chunk.weights)
        sums.addmm_(z.T, weighted)
        squares.addmm_(z.square_().T, weighted)
    rows.processes.add(count, sums, squares, products)
    count, products = mirrored(count), mirrored(products)
    scatter = squares - sums.square() / count.clamp_(min=1e-3)
    scatter = scatter.where((scatter > 1e-12 * squares) & (count > 2), torch.inf)
    return (products - sums * sums.T / count) / (scatter * scatter.T).sqrt(), count


class Moments:
    """First and second moments of the continuous columns, overall and within each discrete level."""

    def __init__(self, rows: Rows) -> None:
        continuous, discrete = rows.schema.continuous, rows.schema.discrete
        size, self.count = len(continuous), rows.count
        indicators = Indicators(rows.schema.array[discrete], rows.device)
        # Raw moments lose every digit to a large offset, and overflow at a large scale.
        centre = rows.sample(63).columns(continuous).to(rows.dtype).median(0).values
        span = centre.new_tensor((rows.summary.high - rows.summary.low)[continuous])
        span = span.where(span > 0, 1)
        # Over many chunks, a float32 sum would lose the digits that tell strong links apart.
        dtype = torch.float64 if rows.count > 1 << 21 else product_dtype(rows.dtype)
        self.products = centre.new_zeros(size, size, dtype=dtype)
        self.sums = centre.new_zeros(size, dtype=torch.float64)
        self.by_level = self.sums.new_zeros(2 * size, indicators.width)
        self.squares = torch.zeros_like(self.sums)
        for chunk in rows.chunks(per_chunk(size + indicators.width, rows.device, least=1024)):
            z = (chunk.columns(continuous) - centre).to(self.products.dtype).div_(span)
            add_products(self.products, z, chunk.weights)
            weighted = z if chunk.weights is None else z * chunk.weights[:, None]
            self.sums += weighted.sum(0)
            if len(discrete):
                powers = torch.cat([weighted, weighted.double() * z], 1)
                self.by_level.addmm_(powers.T, indicators.encode(chunk.columns(discrete), torch.float64))
                self.squares += powers[:, size:].sum(0)
        rows.processes.add(self.products, self.sums, self.by_level, self.squares)
        self.mean = self.sums / self.count
        self.variance = (self.products.diagonal() / self.count - self.mean.square()).clamp(min=0)

    def correlation(self) -> Tensor:
        """Between continuous columns, with zeros for a constant one."""
        inverse = self.variance.rsqrt().nan_to_num(posinf=0)
        products = mirrored(self.products)
        return (products / self.count - self.mean.outer(self.mean)) * inverse.outer(inverse)

    def information(self) -> Tensor:
        """Between continuous columns. It takes the place of the products in memory."""
        result, size = self.products, len(self.products)
        inverse = self.variance.rsqrt().nan_to_num(posinf=0)
        mean, inverse = (self.mean * inverse).to(result), (inverse / self.count**0.5).to(result)
        for span in spans(size, per_chunk(size, result.device, 1 << 17, least=64)):
            rest = slice(span.start, None)
            correlation = (result[span, rest] * inverse[rest]).mul_(inverse[span, None])
            correlation.addr_(mean[span], mean[rest], alpha=-1)
            set_symmetric(result, gaussian_information(correlation), span.start)
        return result

    def information_with(self, counts: PairCounts) -> Tensor:
        """(continuous, discrete): what a Gaussian for each level gains over one for all."""
        indicators = counts.indicators
        sums, squares = self.by_level.chunk(2)
        first_sums = self.sums[:, None] - indicators.sum(sums, 1)
        first_squares = self.squares[:, None] - indicators.sum(squares, 1)
        scatter = (squares - sums.square() / counts.single.clamp(min=1e-9)).clamp(min=0)
        first_scatter = (first_squares - first_sums.square() / counts.first.clamp(min=1e-9)).clamp(min=0)
        variance = (self.squares / self.count - self.mean.square())[:, None]
        pooled = (indicators.sum(scatter, 1) + first_scatter) / self.count + 1e-12 * variance

        def loss(scatter: Tensor, count: Tensor, pooled: Tensor) -> Tensor:
            # One imagined row of the pooled variance keeps a rare level from looking infinitely sharp.
            shrunk = (scatter + pooled) / (count + 1)
            return count * (shrunk / variance).log() + scatter / shrunk - count

        total = indicators.sum(loss(scatter, counts.single, pooled[:, indicators.owners]), 1)
        total += loss(first_scatter, counts.first, pooled)
        return (total / (-2 * self.count)).nan_to_num(0, 0, 0).clamp(min=0)
