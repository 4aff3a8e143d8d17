"""Training logistic factors, and mixtures of very many of them.

The components are points of a small Gaussian space, and one network decodes a point into every node's
shift. So thousands of components cost few parameters. Each step draws fresh points; the model that is
kept holds the shifts of a fixed, even set of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation
from ..factors.base import Batch, Given
from ..factors.logistic import Logistic, log_prob_of
from ..inference.states import draw_states
from ..models.density import TreeDensity
from ..randomness import generator, uniform
from .factors import Recipe
from .training import Adam, History, Training, progress_bar

_FREE, _LINEAR, _HIDDEN, _DECODER = range(4)
_FIRST_PENALTIES = (0.0, 3.0, 3.0, 0.05)  # for each of those kinds of parameter, in nats over all the rows
_FEATURES = 64
_TUNINGS, _CHECKS = 40, 8


class Plan(NamedTuple):
    """The sizes of a run. They follow from the data's shape alone, so that results repeat."""

    dimensions: int
    points: int
    """The components of each step."""
    batch: int
    steps: int
    rate: float

    @classmethod
    def of(cls, rows: Rows, is_forest: bool, options: Training) -> "Plan":
        width = int((rows.schema.array - 1).sum())
        # A forest leaves more to its components, and scores them by one cheap matrix product.
        points = min(1024, max(256 if is_forest else 128, (1 << 17 if is_forest else 1 << 15) // width))
        batch = options.batch_size or int(min(rows.count, 256 if rows.count < 50_000 else 512))
        steps = int(min(400 + rows.count / 6, 3000, max(500, 1.8e8 / (batch * width))))
        steps = steps if options.max_steps is None else options.max_steps
        return cls(8 if points > 128 else 5, points, batch, steps, options.learning_rate or 0.06)


class _Parts(NamedTuple):
    """Views into one vector of parameters."""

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


class LatentTrainer:
    """Holds every parameter in one vector, so that a step of Adam is a few operations."""

    def __init__(self, model: Factorisation, rows: Rows, components: int, recipe: Recipe) -> None:
        self.model, self.rows, self.recipe = model, rows, recipe
        self.plan = plan = Plan.of(rows, model.layout.structure.max_parents <= 1, recipe.training)
        if 1 < components <= plan.points:  # so few that each step can use the very ones that are kept
            self.plan = plan = plan._replace(points=components)
        self.history: History = []
        self.factors = [term.factor for term in model.terms if isinstance(term.factor, Logistic)]
        self.is_mixed, like = components > 1, model.loc
        for factor, read in zip(self.factors, self._read(rows.sample(2048)), strict=True):
            factor.start(Batch(*read))
        parts: list[tuple[Tensor, Tensor | int]] = []
        for factor in self.factors:
            is_logit = torch.arange(factor.weight.shape[1], device=like.device)[:, None] < factor.logits
            decoder = like.new_empty(0 if factor.shifts is None else factor.shifts[..., 0].numel(), _FEATURES)
            parts += [(factor.weight, torch.where(is_logit, _LINEAR, _HIDDEN)), (factor.bias, _FREE)]
            parts += [(factor.mix, _HIDDEN), (decoder.normal_(generator=generator(like.device), std=0.01), _DECODER)]
        parts.append(
            (
                like.new_empty(_FEATURES, plan.dimensions).normal_(
                    generator=generator(like.device), std=plan.dimensions**-0.5
                ),
                _FREE,
            )
        )
        parts.append((like.new_empty(_FEATURES, 1).normal_(generator=generator(like.device), std=0.5), _FREE))
        parts.append((like.new_zeros(_FEATURES), _FREE))
        self.shapes = [tensor.shape for tensor, _ in parts]
        self.kinds = torch.cat([(torch.zeros_like(own, dtype=torch.long) + kind).flatten() for own, kind in parts])
        self.adam = Adam(torch.cat([tensor.detach().flatten() for tensor, _ in parts]))
        self.penalties = like.new_tensor(_FIRST_PENALTIES)
        with torch.device("cpu"):
            sobol = torch.quasirandom.SobolEngine(plan.dimensions, scramble=True, seed=0)
            self.grid = sobol.draw(components).to(like).T
        self.best = self.adam.average.clone()

    def _read(self, rows: Rows) -> list[tuple[Tensor, Given]]:
        data = self.model.columns(rows.values), self.model.context_columns(rows.context)
        return [term._replace(is_mixed=False).read(*data) for term in self.model.terms]

    def _unpack(self, vector: Tensor, quantiles: Tensor) -> _Parts:
        flat = vector.split([shape.numel() for shape in self.shapes])
        *parts, weight, bias, mixing = (part.view(shape) for part, shape in zip(flat, self.shapes, strict=True))
        owns = zip(self.factors, parts[::4], parts[1::4], parts[2::4], strict=True)
        factors = [factor.view(dict(zip(("weight", "bias", "mix"), own, strict=True))) for factor, *own in owns]
        features = silu(torch.addmm(bias, weight, torch.special.ndtri(quantiles.clamp(1e-5, 1 - 1e-5))))
        features = (features - features.mean(1, keepdim=True)) * (2 / _FEATURES**0.5)
        return _Parts(factors, parts[3::4], features, (0.3 * mixing @ features).log_softmax(0))

    @torch.enable_grad()
    def _gradient(self, vector: Tensor, batch: Rows) -> Tensor:
        """Of the mean log-likelihood. It passes through only a component drawn from each row's posterior."""
        data, vector, points = self._read(batch), vector.detach().requires_grad_(), self.grid[:, : self.plan.points]
        parts = self._unpack(
            vector, points if points.shape == self.grid.shape else (points + uniform(points[:, :1])).frac()
        )
        totals = []
        logits = [factor.shared_logits(given) for factor, (_, given) in zip(parts.factors, data, strict=True)]
        if self.is_mixed:
            with torch.no_grad():
                chosen = draw_states(self._crossed(parts, data, logits).T, 1)[:, 0]
            features = parts.features.index_select(1, chosen)
            totals.append(parts.log_weights[chosen].sum())
            for number, (factor, (_, given)) in enumerate(zip(parts.factors, data, strict=True)):
                shifts = parts.shifts(number, features)
                if shifts.shape[2] > 1:
                    shifts = shifts.take_along_dim(factor.shift_rows(given)[:, :, None], 2)
                logits[number] = logits[number] + shifts.squeeze(2)
        totals += [log_prob_of(value, own).sum() for (value, _), own in zip(data, logits, strict=True)]
        return torch.autograd.grad(torch.stack(totals).sum() / len(batch), vector)[0]

    def _crossed(self, parts: _Parts, data: list[tuple[Tensor, Given]], logits: list[Tensor]) -> Tensor:
        scores = [
            factor.crossed(*data[number], logits[number], parts.shifts(number, parts.features))
            for number, factor in enumerate(parts.factors)
        ]
        return sum(scores, parts.log_weights[:, None])

    def store(self, model: TreeDensity) -> None:
        parts, model.history = self._unpack(self.best, self.grid[:, : model.components]), self.history
        if model.mixing is not None:
            model.mixing.copy_(parts.log_weights)
        for number, (term, factor) in enumerate(zip(model.factorisation().terms, parts.factors, strict=True)):
            for name, tensor in term.factor.tensors().items():
                tensor.copy_(parts.shifts(number, parts.features) if name == "shifts" else factor.tensors()[name])

    def scores(self, rows: Rows, points: int, vector: Tensor | None = None) -> Tensor:
        parts, scores = self._unpack(self.best if vector is None else vector, self.grid[:, :points]), []
        for chunk in rows.chunks(256):
            data = self._read(chunk)
            logits = [factor.shared_logits(given) for factor, (_, given) in zip(parts.factors, data, strict=True)]
            if self.is_mixed:
                scores.append(self._crossed(parts, data, logits).logsumexp(0))
            else:
                scores.append(
                    torch.cat([log_prob_of(own, at) for (own, _), at in zip(data, logits, strict=True)]).sum(0)
                )
        return torch.cat(scores)

    def _pull(self, vector: Tensor, softness: float) -> Tensor:
        """The gradient of the penalties, before their strengths: L2 for the decoder, and L1 for the parents."""
        return torch.where(self.kinds == _DECODER, vector, (vector / softness).clamp_(-1, 1))

    def _tune(self, held_out: Rows) -> None:
        """Move each penalty the way that helps the held-out rows, taking Adam's power for the curvature."""
        adam = self.adam
        pull = self._pull(adam.average, 0.05)
        effects = self._gradient(adam.average, held_out) * pull.abs() * pull / (adam.power + 1e-9)
        effects = torch.where(self.kinds == _DECODER, effects / pull.abs().clamp(min=1e-9), effects)
        self.penalties *= (-0.2 * self.penalties.new_zeros(4).index_add_(0, self.kinds, effects).sign()).exp()

    def train(self, held_out: Rows) -> None:
        plan, adam, rows = self.plan, self.adam, self.rows
        stream, checks = torch.Generator(rows.device).manual_seed(self.recipe.seed), held_out.sample(1024)
        start = record = float(self.scores(checks, 2 * plan.points).mean())
        strengths, self.history = self.penalties[self.kinds] / rows.count, [(0, 0.0)]
        with progress_bar(plan.steps, self.recipe.training) as bar:
            for step in range(1, plan.steps + 1):
                done = step / plan.steps
                gradient = self._gradient(adam.current, rows[rows.positions(plan.batch, stream)])
                gradient.addcmul_(strengths, self._pull(adam.current, 1e-3), value=-1)
                adam.step(gradient, plan.rate * min(1, 2.02 - 2 * done))
                bar.update()
                if step % -(-plan.steps // _TUNINGS) == 0 and 0.15 < done < 0.85:
                    self._tune(held_out[held_out.positions(min(512, len(held_out)), stream)])
                    strengths = self.penalties[self.kinds] / rows.count
                if (is_last := done == 1 or self.recipe.is_late) or step % -(-plan.steps // _CHECKS) == 0:
                    score = float(self.scores(checks, 2 * plan.points, adam.average).mean())
                    self.history.append((step, score - start))
                    # A thousand rows cannot tell near states apart, and then the later one is the better bet.
                    if score > record - 0.01:
                        self.best, record = adam.average.clone(), max(score, record)
                if is_last:
                    break
