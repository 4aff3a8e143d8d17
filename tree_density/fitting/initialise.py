"""Where EM starts: a structure, and for a mixture a first assignment of the rows to its components."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.rows import Rows
from ..factors.gaussian import LinearGaussian
from ..information.counts import Indicators
from ..information.penalties import Penalty
from ..randomness import generator, normal
from ..schema import Schema
from ..structure import Structure
from ..tensors import index
from .em import Estimate, drawn_rounds, em, started
from .expect import draw, draw_marginally, is_exact
from .holdout import mean_log_likelihood, scored_part
from .maximise import maximise
from .search import Search
from .spec import Spec

_PILOT_ROWS, _PILOT_CELLS = 8192, 1 << 21
_RESTARTED_CELLS = 1 << 18  # times the components: below this, a pilot is cheap enough to repeat
_DIMENSIONS = 16  # in which k-means works, and the most clusters that a continuous mixture's tree is given


def initialise(spec: Spec, rows: Rows, earlier: Estimate | None = None, tries: int = 3) -> Estimate:
    """`earlier` is a simpler single model to build on. A search or a pilot is repeated at most `tries` times."""
    is_tree = spec.max_parents in (0, 1) and (spec.constraints is None or spec.constraints.is_local)
    if spec.has_labels(rows):
        labelled = _clustered(spec, rows.resident, tries)
        spec = replace(spec, structure=spec.structure or Search(labelled, spec).best(spec))
        return Estimate(spec, maximise(spec.untrained, labelled), labelled)
    if spec.components != 1 and spec.structure is None and spec.max_parents == 1:
        # In a continuous mixture, a node's one edge should go to what a few clusters leave unexplained.
        count = max(
            2, min(_DIMENSIONS, int(rows.count // 1000), _DIMENSIONS if spec.components == "auto" else spec.components)
        )
        search = Search(_clustered(replace(spec, components=count), rows, 1), replace(spec, penalty=_lenient(spec)))
        spec = replace(spec, structure=search.best(spec))
    if rows.has_missing and (spec.is_all_logistic(rows) or not is_tree or rows.schema.arrows):
        # Few rows show a whole large family. A tree's draws hide part of what a tree lacks, and a network's show more.
        tree = replace(spec, structure=None, max_parents=1, constraints=None, components=1, discrete_factor="table")
        earlier = started(earlier or _searched(tree, rows, None), rows)
        if spec.is_all_logistic(rows):
            completed = draw(earlier.fitted, rows, earlier.completed)
            return Estimate(
                replace(spec, structure=spec.structure or Search(completed, spec).best(spec)), earlier.model, completed
            )
        rounds = min(tries, drawn_rounds(rows)) if spec.structure is None else 1
        estimate = em(earlier._replace(spec=spec), spec.untrained.on_available_cases, rows, None, rounds)
        agreed = rows.processes.first(estimate.spec.structure)
        return estimate if agreed == estimate.spec.structure else Estimate(replace(spec, structure=agreed))
    if spec.structure is not None:
        return Estimate(spec)
    return _searched(spec, rows, earlier)


def _searched(spec: Spec, rows: Rows, earlier: Estimate | None) -> Estimate:
    start = None if earlier is None else earlier.spec.structure
    search = earlier.search if earlier and earlier.search and earlier.search.rows is rows else Search(rows, spec)
    return Estimate(replace(spec, structure=search.best(spec, start)), search=search)


def _lenient(spec: Spec) -> Penalty:
    """A logistic edge has its own lasso, so the default need not drop it."""
    return "none" if spec.penalty == "auto" else spec.penalty


def _clustered(spec: Spec, rows: Rows, tries: int) -> Rows:
    """`rows`, completed and labelled by a pilot: k-means, and then a mixture of linear trees on a sample."""
    pilot = Spec(
        LinearGaussian, spec.training, spec.seed, spec.deadline, 1, spec.components, penalty="bic", is_pilot=True
    )
    pilot = pilot.untrained
    tamed, restore = (rows, None) if spec.family is LinearGaussian or not len(rows.schema.continuous) else _tamed(rows)
    tamed = replace(tamed, schema=Schema(rows.schema.levels)) if rows.schema.domains else tamed
    sample, found = tamed.sample(max(1024, min(_PILOT_ROWS, _PILOT_CELLS // len(rows.schema)))), []
    points, edgeless = _embedded(sample), replace(pilot, structure=Structure([()] * len(rows.schema)))

    def improved(estimate: Estimate, rounds: int) -> Estimate:
        rounds = rounds if is_exact(estimate.fitted, sample) else rounds // 4  # draws are dear, and soon only wander
        return em(estimate, estimate.spec, sample, None, rounds)

    for _ in range(tries if sample.values.numel() * spec.components < _RESTARTED_CELLS else 1):
        labelled = replace(draw_marginally(sample, tamed), labels=_k_means(points, spec.components))
        estimate = started(Estimate(edgeless, completed=labelled), sample)
        if sample.has_missing or not len(rows.schema.continuous):  # k-means is a poor judge of these
            estimate = improved(estimate, 10)
        for rounds in (4, 12) if not spec.is_late else ():
            estimate = improved(em(estimate, pilot, sample, None, 1), rounds)
        found.append(estimate)
    if len(found) > 1:
        estimate = max(found, key=lambda each: mean_log_likelihood(each.fitted, scored_part(sample)))
    labelled = draw(estimate.fitted, tamed, estimate.completed if sample is tamed else None)
    values = rows.values if not rows.has_missing else labelled.values if restore is None else restore(labelled.values)
    if rows.has_missing and len(recorded := rows.schema.recorded):
        nearest = rows.schema.domains_of(recorded.tolist(), rows.device).nearest(values[:, recorded].T).T
        values = values.index_copy(1, index(recorded, rows.device), nearest.to(values)).where(
            rows.values.isnan(), values
        )
    return replace(labelled, values=values, schema=rows.schema)


def _tamed(rows: Rows) -> tuple[Rows, Callable[[Tensor], Tensor]]:
    """With heavy tails drawn in and ties broken, so that Gaussians spend no component on either; and the way back."""
    values, nodes = rows.values.to(rows.dtype), index(rows.schema.continuous, rows.device)
    sample = rows.sample(2048).values[:, nodes].to(rows.dtype)
    centre = sample.nanmedian(0).values.nan_to_num(0)
    spread = (sample - centre).abs().nanmean(0).nan_to_num(1).clamp(min=torch.finfo(rows.dtype).tiny)
    tamed = ((values[:, nodes] - centre) / spread).asinh()

    def restore(completed: Tensor) -> Tensor:
        low, high = (values.new_tensor(bound)[nodes] for bound in (rows.summary.low, rows.summary.high))
        numbers = (completed[:, nodes].sinh() * spread + centre).clamp(low, high)
        return completed.index_copy(1, nodes, numbers).where(values.isnan(), values)

    return replace(rows, values=values.index_copy(1, nodes, tamed + 0.03 * normal(tamed))), restore


def _embedded(rows: Rows) -> Tensor:
    """The standardised columns and the indicators, with NaN where missing, or their leading principal components."""
    schema, values = rows.schema, rows.columns(rows.schema.continuous).double()
    values = values - values.nanmean(0)
    points = (values / values.square().nanmean(0).sqrt().clamp(min=1e-300)).clamp(-5, 5).float()
    if len(schema.discrete):
        indicators, codes = (
            Indicators(schema.array[schema.discrete], rows.device),
            rows.columns(schema.discrete).float(),
        )
        ones = indicators.encode(codes.nan_to_num(0), torch.float32).masked_fill(
            codes.isnan()[:, indicators.owners], torch.nan
        )
        points = torch.cat([points, 2 * (ones - ones.nanmean(0))], 1)
    if min(points.shape) <= _DIMENSIONS:
        return points
    # Randomised subspace iteration; `torch.pca_lowrank` would draw from the global stream.
    points, basis = points.nan_to_num(0), normal(points, points.shape[1], _DIMENSIONS)
    for _ in range(3):
        basis = torch.linalg.qr(points.T @ (points @ basis)).Q
    return points @ basis


def _k_means(points: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm on the observed coordinates, from the best of a few k-means++ candidates at each step."""
    is_observed, points = (~points.isnan()).to(points), points.nan_to_num(0)
    norms = points.square().sum(1, keepdim=True)

    def squared_distances(centres: Tensor) -> Tensor:
        return (norms - 2 * points @ centres.T + is_observed @ centres.square().T).clamp_(min=0)

    centres, nearest = points[:0], torch.full_like(norms, 1e20)
    for _ in range(count):
        candidates = points[torch.multinomial(nearest[:, 0] + 1e-12, 4, True, generator=generator(points.device))]
        options = squared_distances(candidates).minimum(nearest)
        best = options.sum(0).argmin()
        centres, nearest = torch.cat([centres, candidates[best, None]]), options[:, best, None]
    for _ in range(10):
        labels = squared_distances(centres).argmin(1)
        sums, counts = (torch.zeros_like(centres).index_add_(0, labels, each) for each in (points, is_observed))
        centres = torch.where(counts > 0, sums / counts.clamp(min=1), centres)
    return labels
