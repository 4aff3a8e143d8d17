"""The sparse part of a Hessian, from few products with it."""

import math
from collections.abc import Callable

import torch
from scipy.sparse import csr_array, diags, triu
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
_MOST_BUCKETS = 160  # enough for rows of a few hundred entries


def row_width(size: int) -> int:
    """How many entries of a dense row to keep: all of them in a small matrix."""
    return max(64, (1 << 17) // max(size, 1))


def sparse_hessian(product: Product, unit: Tensor) -> csr_array:
    """The diagonal and each row's largest entries, less any dense terms of rank one.

    `unit` is a rough scale for each latent. Hashed probes go on until the entries found explain the answers to
    independent probes, or until it is cheaper to ask for the columns that they do not explain.
    """
    size, rest = len(unit), _Remainder(lambda vectors: unit[:, None] * product(unit[:, None] * vectors), unit)
    rest.remove_dense_terms()
    buckets = 4
    while sum(sketch.buckets for sketch in rest.sketches) + buckets <= _MOST_BUCKETS:
        # A sketch takes about four products a bucket. While most rows are unexplained, more sketches will follow.
        if (count := len(rest.unexplained())) <= buckets * (24 if 2 * count > size else 4):
            break
        rest.peel(_Sketch(rest.times, unit, buckets, base=256), rest.noise)
        if len(rest.unexplained()) > count / 2:
            rest.remove_dense_terms()
            buckets *= 2
    if len(rest.unexplained()) <= _MOST_COLUMNS:
        rest.read_columns(rest.unexplained())
    else:
        rest.read_through_noise()
    scaling = diags(1 / unit.cpu().numpy())
    upper = scaling @ triu(rest.known()) @ scaling
    return csr_array(upper + triu(upper, 1).T)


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
        cells = cells[self.cells[cells, 0].abs() > self.base**0.5 * noise[cells // self.buckets]]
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
        self.norms = _row_norms(self.misfits)
        self.noise = 5 * NOISE * self.norms

    def times(self, vectors: Tensor) -> Tensor:
        """The product without the dense terms."""
        return self.product(vectors).nan_to_num(0, 0, 0).addmm_(self.left, self.right.T @ vectors, alpha=-1)

    def known(self) -> csr_array:
        rows, columns, values = (field.cpu().numpy() for field in _mirrored(*_joined(self.found)))
        return csr_array((values, (rows, columns)), shape=(len(self.all), len(self.all)))

    def columns(self, which: Tensor, known: Tensor | None = None) -> Tensor:
        """Columns less the dense terms and what is `known`, with zeros where only rounding is left."""
        known = self.like.new_zeros(()) if known is None else known
        block = self.times((self.all[:, None] == which).to(self.like)) - known
        return block * (block.abs() > NOISE * (self.left.abs() @ self.right[which].abs().T + known.abs()))

    def unexplained(self) -> Tensor:
        return self.all[_row_norms(self.misfits) > _NEGLIGIBLE * self.norms + self.noise]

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
            agrees = (block - c * u[:, None] * u[which]).abs() < 30 * NOISE * block.abs()
            if agrees[support].double().mean() < 0.75:
                return
            self.left, self.right = torch.column_stack([self.left, c * u]), torch.column_stack([self.right, u])
            self.misfits -= c * u[:, None] * (u @ self.checks)
            self.norms = self.norms.where(u == 0, _row_norms(self.misfits))
            for sketch in self.sketches:
                sums = u.new_zeros(sketch.answers.shape[1:]).index_add(0, sketch.bucket, u[:, None] * sketch.codes)
                sketch.answers -= c * u[:, None, None] * sums
                sketch.is_new.fill_(True)

    def peel(self, sketch: _Sketch, noise: Tensor) -> None:
        """Add a sketch. Each entry that is read, and its mirror image, may leave others alone in their cells."""
        self.sketches.append(sketch)
        for entries in self.found:
            sketch.subtract(*_mirrored(*entries))
        for _ in range(32):  # a misread entry is cancelled by another sketch, and could be misread for ever
            known = len(self.found)
            for each in self.sketches[::-1]:
                self.record(*each.singletons(noise))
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
        """Add the largest entries that remain in these columns."""
        size, known, parts = len(self.all), self.known(), self.found[:1]
        for span in spans(len(which), min(128, per_chunk(size, which.device, 1 << 22))):
            some = which[span]
            block = self.columns(some, self.like.new_tensor(known[some.tolist()].toarray().T))
            weights = (block.square() / self.norms[:, None]).nan_to_num(0)
            rows = weights.masked_fill(self.all[:, None] == some, torch.inf).topk(min(row_width(size), size), 0).indices
            parts.append((rows.flatten(), some.repeat(len(rows)), block.gather(0, rows).flatten()))
        self.found.append(_once_each(*_joined(parts), size))

    def read_through_noise(self) -> None:
        """For a large dense matrix: the entries that stand out, by binary digits, and Hutchinson's diagonal."""
        self.sketches.clear()
        sketch = _Sketch(self.times, self.like, 32, base=2)
        self.peel(sketch, self.noise + 6 * sketch.answers[:, :, 0].abs().median(1).values)
        own = sketch.answers[self.all, sketch.bucket]
        self.record(self.all, self.all, (own * sketch.codes).sum(1) / sketch.codes.square().sum(1))


def _row_norms(answers: Tensor) -> Tensor:
    """Of a matrix, from its products with standard normal vectors."""
    return answers.square().mean(1).sqrt()


def _joined(parts: list[Entries]) -> Entries:
    rows, columns, values = map(torch.cat, zip(*parts, strict=True))
    return rows, columns, values


def _mirrored(rows: Tensor, columns: Tensor, values: Tensor) -> Entries:
    return torch.cat([rows, columns]), torch.cat([columns, rows]), torch.cat([values, values * (rows != columns)])


def _once_each(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Entries:
    """One entry for each pair of latents: the mean of its readings."""
    pairs, which = (rows.minimum(columns) * size + rows.maximum(columns)).unique(return_inverse=True)
    return pairs // size, pairs % size, values.new_zeros(len(pairs)).index_add(0, which, values) / which.bincount()
