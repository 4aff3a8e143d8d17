r"""The M step for logistic factors, and for a continuous mixture of them.

.. math:: f(x) = \int p(z) \prod_i f_i(x_i \mid x_{pa(i)}, z) \, dz
    \approx \sum_{k=1}^M \pi(z_k) \prod_i f_i(x_i \mid x_{pa(i)}, z_k)

One network decodes the Gaussian z into a shift of every node's logits, so thousands of components cost few
parameters. The integral is by quasi-Monte Carlo: each step shifts the Sobol points at random, and the model that
is kept holds the shifts of a fixed set.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..data.rows import Rows
from ..data.supply import Supply
from ..evaluation.factorisation import Factorisation
from ..factors.base import Batch, Given
from ..factors.logistic import Logistic, log_prob_of
from ..inference.states import states_at
from ..models.density import TreeDensity
from ..randomness import normal, uniform
from .ascent import Adam, annealed, ascend
from .budget import grown_batch
from .holdout import can_split, split
from .spec import Spec

FEATURES = 64
"""The width of the decoder."""
_SIZES, _MOST_SHIFTS = (64, 256, 1024, 4096), 1 << 22
_NEGLIGIBLE = 0.003  # nats a row: what a finer quadrature must gain
_FREE, _LINEAR, _HIDDEN, _DECODER = range(4)
_FIRST_PENALTIES = (0.0, 3.0, 3.0, 0.05)  # for each of those kinds of parameter, in nats over all the rows
_MOST_STEPS = 3000  # unless the rows are too many to read in so few
_TUNINGS, _TUNINGS_A_CHECK = 40, 5
_TIE = 0.01  # nats a row: a thousand rows cannot tell nearer states apart, and the later one is the better bet


def fit_logistic(
    blank: Callable[[int], TreeDensity], rows: Rows, held_out: Rows | None, supply: Supply, spec: Spec
) -> TreeDensity:
    """`blank` builds a model of some size. `"auto"` takes the fewest points that integrate as well as the most."""
    if held_out is None:
        rows, held_out = split(rows, spec.seed) if can_split(rows) else (rows, rows)
    width = int((rows.schema.array - 1).sum())
    sizes = [spec.components]
    if spec.components == "auto":
        sizes = [size for size in _SIZES if size * width <= _MOST_SHIFTS] or [_SIZES[0]]
    objective = _PenalisedLikelihood(blank(min(2, sizes[-1])).factorisation(), rows, held_out, supply, sizes[-1], spec)
    steps = objective.steps
    history = ascend(objective, objective.batches(), steps, -(-steps // _TUNINGS), spec, supply.processes)
    if len(sizes) > 1 and not spec.is_late:
        scores = [objective.score(objective.best, held_out.sample(2048), size) for size in sizes]
        sizes = [size for size, score in zip(sizes, scores, strict=True) if score > max(scores) - _NEGLIGIBLE]
    model = blank(sizes[0])
    model.history = history
    objective.store(model)
    return model


class _Decoded(NamedTuple):
    """The mixture at some points, as views into one vector of parameters."""

    factors: list[Logistic]
    decoders: list[Tensor]
    """For each factor, the last layer of the decoder."""
    features: Tensor
    """(features, points): the input of those layers."""
    log_weights: Tensor

    def shifts(self, number: int, features: Tensor) -> Tensor:
        shifts = self.factors[number].shifts
        assert shifts is not None
        return (self.decoders[number] @ features).view(*shifts.shape[:3], -1)

    def log_joint(self, batches: list[tuple[Tensor, Given]], logits: list[Tensor]) -> Tensor:
        """(points, rows)."""
        scores = [
            factor.crossed(*batches[number], logits[number], self.shifts(number, self.features))
            for number, factor in enumerate(self.factors)
        ]
        return sum(scores, self.log_weights[:, None])


class _PenalisedLikelihood:
    """With a lasso on the parents' weights and a ridge on the decoder, whose strengths follow the held-out rows."""

    def __init__(
        self, model: Factorisation, rows: Rows, held_out: Rows, supply: Supply, components: int, spec: Spec
    ) -> None:
        self.model, self.rows, self.held_out, self.is_mixed = model, rows, held_out, components > 1
        # The sizes follow from the data's shape alone, so that results repeat.
        width, options, like = int((rows.schema.array - 1).sum()), spec.training, model.loc
        is_forest = model.layout.structure.max_parents <= 1  # which leaves more to its components, and scores cheaply
        points = min(1024, max(256 if is_forest else 128, (1 << 17 if is_forest else 1 << 15) // width))
        self.points, dimensions = min(points, components), 8 if points > 128 else 5
        usual, length = max(1, int(min(rows.count, 256 if rows.count < 50_000 else 512))), len(rows) + supply.unseen
        batch_size = options.batch_size or grown_batch(usual, length, width + self.points, rows.device, _MOST_STEPS)
        steps = max(min(400 + rows.count / 6, _MOST_STEPS, max(500, 1.8e8 / (usual * width))), length / batch_size)
        self.steps = int(steps) if options.max_steps is None else options.max_steps
        self.rate, self.supply, self.count = options.learning_rate or 0.06, supply, rows.count * length / len(rows)
        self.batch_size = -(-batch_size // supply.processes.size)
        self.generator = torch.Generator(rows.device).manual_seed(spec.seed)
        with torch.device("cpu"):
            self.sobol = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(components).to(like).T

        self.factors = [term.factor for term in model.terms if isinstance(term.factor, Logistic)]
        tensors: list[tuple[Tensor, Tensor | int]] = []
        for factor, batch in zip(self.factors, self._read(rows.sample(2048)), strict=True):
            factor.start(Batch(*batch))
            is_logit = torch.arange(factor.weight.shape[1], device=like.device)[:, None] < factor.logits
            decoder = 0.01 * normal(like, 0 if factor.shifts is None else factor.shifts[..., 0].numel(), FEATURES)
            tensors += [(factor.weight, torch.where(is_logit, _LINEAR, _HIDDEN)), (factor.bias, _FREE)]
            tensors += [(factor.mix, _HIDDEN), (decoder, _DECODER)]
        first_layer = normal(like, FEATURES, dimensions) / dimensions**0.5, normal(like, FEATURES, 1) / 2
        tensors += [(tensor, _FREE) for tensor in (*first_layer, like.new_zeros(FEATURES))]
        self.shapes = [tensor.shape for tensor, _ in tensors]
        self.kinds = torch.cat([(torch.zeros_like(each, dtype=torch.long) + kind).flatten() for each, kind in tensors])
        self.adam = Adam(supply.processes.agreed(torch.cat([tensor.detach().flatten() for tensor, _ in tensors])))
        self.penalties = like.new_tensor(_FIRST_PENALTIES)
        self.strengths = self.penalties[self.kinds] / self.count
        self.best, self.checks, self.tunings = self.adam.average.clone(), held_out.sample(1024), 0
        self.start = self.record = self.score(self.best, self.checks, 2 * self.points)

    def batches(self) -> Iterator[tuple[Tensor | None, ...]]:
        for batch in self.supply.batches(self.rows, self.batch_size):
            yield batch.values, batch.context, self._noise(batch)

    def _noise(self, rows: Rows) -> Tensor:
        """A shift of the points, and a draw for each row. A step takes these as inputs, so that it compiles."""
        return uniform(self.sobol, len(self.sobol) + len(rows), 1)

    def step(self, share: Tensor | float, *batch: Any) -> None:
        rows = replace(self.rows, values=batch[0], context=batch[1], weights=None)
        self.supply.processes.add(gradient := self._gradient(self.adam.current, rows, batch[2]).mul_(self.supply.share))
        gradient.addcmul_(self.strengths, self._pull(self.adam.current, 1e-3), value=-1)
        self.adam.step(gradient, self.rate * annealed(share + 0.01 - 1 / self.steps))

    def check(self, is_last: bool) -> tuple[float, bool]:
        self.tunings += 1
        if 0.15 < self.adam.steps / self.steps < 0.85 and not is_last:
            self._tune(self.held_out[self.held_out.positions(min(512, len(self.held_out)), self.generator)])
        if is_last or self.tunings % _TUNINGS_A_CHECK == 0:
            score = self.score(self.adam.average, self.checks, 2 * self.points)
            if score > self.record - _TIE:
                self.best, self.record = self.adam.average.clone(), max(score, self.record)
        return self.record - self.start, True

    def score(self, vector: Tensor, rows: Rows, points: int) -> float:
        decoded, totals = self._decode(vector, self.sobol[:, :points]), []
        for chunk in rows.chunks(256):
            batches = self._read(chunk)
            logits = [factor.shared_logits(given) for factor, (_, given) in zip(decoded.factors, batches, strict=True)]
            totals.append(
                decoded.log_joint(batches, logits).logsumexp(0).sum() if self.is_mixed else _total(batches, logits)
            )
        return float(sum(totals)) / len(rows)

    def store(self, model: TreeDensity) -> None:
        decoded = self._decode(self.best, self.sobol[:, : model.components])
        if model.mixing is not None:
            model.mixing.copy_(decoded.log_weights)
        for number, (term, factor) in enumerate(zip(model.factorisation().terms, decoded.factors, strict=True)):
            for name, tensor in term.factor.tensors().items():
                tensor.copy_(decoded.shifts(number, decoded.features) if name == "shifts" else factor.tensors()[name])

    def _read(self, rows: Rows) -> list[tuple[Tensor, Given]]:
        data = self.model.columns(rows.values), self.model.context_columns(rows.context)
        return [term._replace(is_mixed=False).read(*data) for term in self.model.terms]

    def _decode(self, vector: Tensor, quantiles: Tensor) -> _Decoded:
        flat = vector.split([shape.numel() for shape in self.shapes])
        *tensors, weight, bias, mixing = (piece.view(shape) for piece, shape in zip(flat, self.shapes, strict=True))
        triples = zip(self.factors, tensors[::4], tensors[1::4], tensors[2::4], strict=True)
        factors = [
            factor.view(dict(zip(("weight", "bias", "mix"), triple, strict=True))) for factor, *triple in triples
        ]
        features = silu(torch.addmm(bias, weight, torch.special.ndtri(quantiles.clamp(1e-5, 1 - 1e-5))))
        features = (features - features.mean(1, keepdim=True)) * (2 / FEATURES**0.5)
        return _Decoded(factors, tensors[3::4], features, (0.3 * mixing @ features).log_softmax(0))

    @torch.enable_grad()
    def _gradient(self, vector: Tensor, rows: Rows, noise: Tensor) -> Tensor:
        """Of the mean log-likelihood, by Fisher's identity: through one point drawn from each row's posterior."""
        batches, vector, points = self._read(rows), vector.detach().requires_grad_(), self.sobol[:, : self.points]
        is_whole = points.shape == self.sobol.shape  # so few that each step can use the very ones that are kept
        decoded = self._decode(vector, points if is_whole else (points + noise[: len(points)]).frac())
        logits = [factor.shared_logits(given) for factor, (_, given) in zip(decoded.factors, batches, strict=True)]
        log_prior = vector.new_zeros(())
        if self.is_mixed:
            with torch.no_grad():
                chosen = states_at(decoded.log_joint(batches, logits).T, noise[len(points) :])[:, 0]
            features, log_prior = decoded.features.index_select(1, chosen), decoded.log_weights[chosen].sum()
            for number, (factor, (_, given)) in enumerate(zip(decoded.factors, batches, strict=True)):
                shifts = decoded.shifts(number, features)
                if shifts.shape[2] > 1:
                    shifts = shifts.take_along_dim(factor.shift_rows(given)[:, :, None], 2)
                logits[number] = logits[number] + shifts.squeeze(2)
        return torch.autograd.grad((log_prior + _total(batches, logits)) / len(rows), vector)[0]

    def _pull(self, vector: Tensor, softness: float) -> Tensor:
        """The gradient of the penalties, before their strengths."""
        return torch.where(self.kinds == _DECODER, vector, (vector / softness).clamp_(-1, 1))

    def _tune(self, held_out: Rows) -> None:
        """Move each penalty along the sign of its hypergradient, taking Adam's power for the curvature."""
        pull = self._pull(self.adam.average, 0.05)
        effects = self._gradient(self.adam.average, held_out, self._noise(held_out)) * pull / (self.adam.power + 1e-9)
        effects = torch.where(self.kinds == _DECODER, effects, effects * pull.abs())
        signs = self.supply.processes.agreed(self.penalties.new_zeros(4).index_add_(0, self.kinds, effects).sign())
        self.penalties *= (-0.2 * signs).exp()
        self.strengths.copy_(self.penalties[self.kinds] / self.count)


def _total(batches: list[tuple[Tensor, Given]], logits: list[Tensor]) -> Tensor:
    return torch.stack([log_prob_of(value, each).sum() for (value, _), each in zip(batches, logits, strict=True)]).sum()
