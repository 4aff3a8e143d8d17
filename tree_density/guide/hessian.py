"""The sparse part of a Hessian, from few products with it."""

import math
from collections.abc import Callable

import torch
from scipy.sparse import csr_array, diags
from torch import Tensor

from ..randomness import generator, normal, uniform
from ..tensors import per_chunk, spans

Product = Callable[[Tensor], Tensor]
"""H @ vectors, for (size, count) vectors."""
Entries = tuple[Tensor, Tensor, Tensor]
"""Rows, columns and values. Those at the same place add up."""

NOISE = 3e-6
"""The relative error of a product that was computed in float32."""
_NEGLIGIBLE = 1e-3  # of a row's norm; a link so weak is worth a millionth of a nat
_MOST_COLUMNS = 4096


def row_width(size: int) -> int:
    """How many entries of a dense row to keep: all of them in a small matrix."""
    return max(64, (1 << 17) // max(size, 1))


def sparse_hessian(product: Product, unit: Tensor) -> csr_array:
    """The diagonal and each row's largest entries, less any dense terms of rank one.

    `unit` is a rough scale for each latent. Hashed probes go on until the entries found explain the answers to
    independent probes, or until it is cheaper to ask for the columns that they do not explain.
    """
    size, rest = len(unit), _Remainder(lambda vectors: unit[:, None] * product(unit[:, None] * vectors), unit)
    for buckets in 4, 4, 8, 16, 32, 64:
        rest.remove_dense_terms()
        if len(rest.unexplained()) <= 24 * buckets:  # about the cost of the hashing so far, and of this one
            break
        rest.hash(buckets, base=256, noise=NOISE * rest.norms)
    if len(rest.unexplained()) <= _MOST_COLUMNS:
        rest.read_columns(rest.unexplained())
    else:
        rest.read_through_noise()
    rows, columns, values = (torch.cat(field) for field in zip(*rest.found, strict=True))
    values = values / (unit[rows] * unit[columns])
    found = csr_array((values.cpu().numpy(), (rows.cpu().numpy(), columns.cpu().numpy())), shape=(size, size))
    return csr_array(found + found.T - diags(found.diagonal()))


class _Sketch:
    """The answers to probes that each cover one bucket of latents, as in an invertible Bloom lookup table.

    Latent j enters its bucket's probes with a random sign times (1, the digits of its place, a random mark). Where
    a row has one entry in a bucket, the ratios of the answers spell out its place, and the mark confirms it.
    """

    def __init__(self, product: Product, like: Tensor, buckets: int, base: int) -> None:
        size, self.buckets, self.base = len(like), buckets, base
        self.order = torch.randperm(size, device=like.device, generator=generator(like.device))
        places, self.bucket = self.order.argsort() // buckets, self.order.argsort() % buckets
        self.powers = base ** torch.arange(math.ceil(math.log(size / buckets + 1, base)), device=like.device)
        digits = (places[:, None] // self.powers % base).to(like) * (2 / (base - 1)) - 1
        codes = torch.column_stack([torch.ones_like(like), digits, 2 * uniform(like) - 1])
        self.codes = codes * normal(like, size, 1).sign()
        self.answers = like.new_empty(size, buckets, codes.shape[1])
        for span in spans(buckets, 4):
            self.answers[:, span] = product(self.probes(span).flatten(1)).reshape(size, -1, codes.shape[1])
        self.cells = self.answers.view(size * buckets, -1)
        self.is_new = self.cells[:, 0] != 0

    def probes(self, span: slice) -> Tensor:
        buckets = torch.arange(self.buckets, device=self.bucket.device)[span]
        return (self.bucket[:, None] == buckets)[:, :, None] * self.codes[:, None]

    def subtract(self, rows: Tensor, columns: Tensor, values: Tensor) -> None:
        cells = rows * self.buckets + self.bucket[columns]
        self.cells.index_add_(0, cells, self.codes.index_select(0, columns).mul_(-values[:, None]))
        self.is_new[cells] = True

    def singletons(self, noise: Tensor) -> Entries:
        """The entries that are alone in a cell that has changed, each pair of latents once."""
        size, (cells,) = len(noise), self.is_new.nonzero(as_tuple=True)
        self.is_new.zero_()
        cells = cells[self.cells[cells, 0].abs() > 10 * noise[cells // self.buckets]]
        rows, answers = cells // self.buckets, self.cells.index_select(0, cells)
        digits = ((answers[:, 1:-1] / answers[:, :1] + 1) * ((self.base - 1) / 2)).round().clamp(0, self.base - 1)
        places = (digits.long() * self.powers).sum(1)
        columns = self.order[(places * self.buckets + cells % self.buckets) % size]
        codes = self.codes.index_select(0, columns)
        values = answers[:, 0] * codes[:, 0]
        is_alone = (answers - values[:, None] * codes).abs().amax(1) < noise[rows]
        return _once_each(rows[is_alone], columns[is_alone], values[is_alone], size)


class _Remainder:
    """A symmetric matrix, less the entries and the dense terms found so far."""

    def __init__(self, product: Product, like: Tensor) -> None:
        self.product, self.like, self.all = product, like, torch.arange(len(like), device=like.device)
        self.found: list[Entries] = [(self.all[:0], self.all[:0], like[:0])]
        self.sketches: list[_Sketch] = []
        self.left = self.right = like.new_zeros(len(like), 0)
        self.checks = normal(like, len(like), 6)
        self.misfits = self.times(self.checks)
        self.norms = self.misfits.square().mean(1).sqrt()

    def times(self, vectors: Tensor) -> Tensor:
        """The product without the dense terms."""
        return self.product(vectors).nan_to_num(0, 0, 0).addmm_(self.left, self.right.T @ vectors, alpha=-1)

    def columns(self, which: Tensor) -> Tensor:
        block = self.times((self.all[:, None] == which).to(self.like))
        return block * (block.abs() > NOISE * (self.left.abs() @ self.right[which].abs().T))

    def unexplained(self) -> Tensor:
        return self.all[self.misfits.square().mean(1).sqrt() > _NEGLIGIBLE * self.norms]

    def sample(self, among: Tensor, count: int) -> Tensor:
        return among[uniform(self.like, len(among)).argsort()[:count]]

    def remove_dense_terms(self) -> None:
        """Find terms c u u' such as that of a sum-to-zero constraint. Medians ignore the sparse entries."""
        while len(among := self.unexplained()) > 16:
            block = self.columns(self.sample(among, 6))
            support = block[:, (block != 0).sum(0).argmax()].nonzero()[:, 0]
            if len(support) <= 16:
                return
            which = self.sample(support, 7)
            block = self.columns(which)
            ratios = (block[support] / block[support, :1]).nanmedian(0).values
            u = (block / ratios).median(1).values
            c = (ratios / u[which]).median()
            agrees = (block - c * u[:, None] * u[which]).abs() < 10 * NOISE * block.abs()
            if agrees[support].double().mean() < 0.75:
                return
            self.left, self.right = torch.column_stack([self.left, c * u]), torch.column_stack([self.right, u])
            self.misfits -= c * u[:, None] * (u @ self.checks)
            for sketch in self.sketches:
                sums = u.new_zeros(sketch.answers.shape[1:]).index_add(0, sketch.bucket, u[:, None] * sketch.codes)
                sketch.answers -= c * u[:, None, None] * sums
                sketch.is_new.fill_(True)

    def hash(self, buckets: int, base: int, noise: Tensor) -> None:
        """Add a sketch, and peel: each entry that is read, and its mirror image, may leave others alone."""
        self.sketches.append(_Sketch(self.times, self.like, buckets, base))
        for entries in self.found:
            self.sketches[-1].subtract(*_mirrored(*entries))
        for _ in range(32):  # a misread entry is cancelled by another sketch, and could be misread for ever
            known = len(self.found)
            for sketch in self.sketches[::-1]:
                self.record(*sketch.singletons(noise))
            if len(self.found) == known:
                return

    def record(self, rows: Tensor, columns: Tensor, values: Tensor) -> None:
        if len(rows):
            self.found.append((rows, columns, values))
            rows, columns, values = _mirrored(rows, columns, values)
            self.misfits.index_add_(0, rows, self.checks.index_select(0, columns).mul_(-values[:, None]))
            for sketch in self.sketches:
                sketch.subtract(rows, columns, values)

    def read_columns(self, which: Tensor) -> None:
        """Replace what is known among these latents with the largest entries of their columns."""
        size, is_read, parts = len(self.all), torch.isin(self.all, which), self.found[:1]
        self.found = [(a[kept], b[kept], v[kept]) for a, b, v in self.found for kept in [~(is_read[a] & is_read[b])]]
        for span in spans(len(which), min(128, per_chunk(size, which.device, 1 << 22))):
            block = self.columns(which[span])[which]
            weights = block.square() / self.norms[which, None]
            weights.diagonal(-span.start).fill_(torch.inf)
            places = weights.topk(min(row_width(len(which)), len(which)), 0).indices
            parts.append((which[places].flatten(), which[span].repeat(len(places)), block.gather(0, places).flatten()))
        rows, columns, values = (torch.cat(field) for field in zip(*parts, strict=True))
        self.found.append(_once_each(rows, columns, values, size))

    def read_through_noise(self) -> None:
        """For a large dense matrix: Hutchinson's estimate of the diagonal, then the entries that stand out."""
        finest = self.sketches[-1]
        own = finest.answers[self.all, finest.bucket]
        self.record(self.all, self.all, (own * finest.codes).sum(1) / finest.codes.square().sum(1))
        background = finest.answers[:, :, 0].abs().median(1).values
        self.sketches.clear()
        self.hash(16, base=2, noise=(6 * background).maximum(NOISE * self.norms))


def _mirrored(rows: Tensor, columns: Tensor, values: Tensor) -> Entries:
    return torch.cat([rows, columns]), torch.cat([columns, rows]), torch.cat([values, values * (rows != columns)])


def _once_each(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Entries:
    """One entry for each pair of latents: the mean of its readings."""
    pairs, which = (rows.minimum(columns) * size + rows.maximum(columns)).unique(return_inverse=True)
    return pairs // size, pairs % size, values.new_zeros(len(pairs)).index_add(0, which, values) / which.bincount()
