r"""Expectation-maximisation, which raises :math:`\sum_n w_n \log p(\text{observed cells of row } n)`."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ..data.copies import distinct
from ..data.rows import Rows
from ..data.supply import Supply
from ..factors.table import Table
from ..information.counts import PairCounts
from ..models.density import TreeDensity
from ..search.constraints import complexity
from ..tensors import index
from .expect import ExpectedRows, draw, draw_marginally, expected_counts, has_closed_form, is_exact
from .holdout import can_split, mean_log_likelihood, scored_part, split
from .maximise import maximise, set_mixing, solve
from .search import Search
from .spec import Spec

_EXACT_ROUNDS, _MIXTURE_ROUNDS, _TRAINED_ROUNDS = 300, 30, 6
_EXACT_PROGRESS = 1e-3  # nats in all for each parameter, whose noise alone is worth 0.5
_MIXTURE_PROGRESS = 2e-4  # nats a cell: a mixture's likelihood creeps up for hundreds of rounds
_TRAINED_PROGRESS = 0.01  # nats a held-out row, for each variable that has missing cells
_NEGLIGIBLE_SHARE = 0.035  # of a column's cells: rough draws of so few cannot move the fit
_CREEPING_ROWS, _PASSES = 1 << 16, 5  # for a streamed mixture: first on so many rows, and then at most so often on all
_DRAFT_CELLS, _FEWEST_DRAFT_ROWS, _FEWEST_SHOWN = 1 << 18, 2000, 20
_AMPLY_COMPLETE = (
    0.8  # of a large table's cells: EM would add few rows to the available cases, at many times their cost
)
_DRAFT_DRAWS = 1 << 17  # missing cells, over all the rounds on a sample
_COPIES, _COPIED_CELLS = 4, 1 << 24


class Estimate(NamedTuple):
    """How far the fit of a spec has come. Its structure is known."""

    spec: Spec
    model: TreeDensity | None = None
    """What the next E step will use."""
    completed: Rows | None = None
    """What the last E step drew."""
    search: Search | None = None
    """What found the structure."""
    is_final: bool = False

    @property
    def counts(self) -> PairCounts | None:
        return None if self.search is None else self.search.counts

    @property
    def fitted(self) -> TreeDensity:
        assert self.model is not None
        return self.model


def converge(estimate: Estimate, rows: Rows, held_out: Rows | None) -> Estimate:
    """Fit the factors in full. Training stops by the `held_out` rows, or else by some that it splits off."""
    if estimate.is_final:
        return estimate
    spec, rounds = estimate.spec, drawn_rounds(rows)
    if not (rows.has_missing or spec.has_labels(rows)):  # nothing is latent, so one M step is all
        if held_out is not None and held_out.has_missing:
            held_out = None if spec.is_all_logistic(rows) else draw(started(estimate, rows).fitted, held_out)
        return estimate._replace(model=maximise(spec, rows, held_out, estimate.counts), is_final=True)
    if spec.is_all_logistic(rows):
        rounds = min(rounds, 2)
    elif spec.present is not None:
        if spec.components == 1:  # draws from a start that is far off would hold the fit back
            estimate = _available_cases(estimate, spec, rows, held_out)
        rounds = 2 * _TRAINED_ROUNDS
    elif spec.components == 1:
        # Curved links must be learned before the first draws, or those would straighten them.
        draft = replace(spec, is_draft=bool(spec.structure and spec.structure.edges))
        sample = draft_rows(rows, spec) if draft.is_draft and rounds > 1 else rows
        if sample is not rows and rows.whole is None and _complete_share(spec, rows) > _AMPLY_COMPLETE:
            return _available_cases(Estimate(spec), spec, rows, held_out)._replace(is_final=True)
        if estimate.model is None or (rounds > 1 and not has_closed_form(estimate.model)):
            estimate = _available_cases(estimate, draft if rounds > 1 else spec.untrained, sample, held_out)
        if is_exact(estimate.fitted, rows):
            rounds = _EXACT_ROUNDS
        elif rounds > 1 and not estimate.fitted.structure.edges:  # the available cases were all there is to know
            rounds = 0
        elif rounds > 1:
            rounds -= 1  # the available cases have made the first
            if sample is not rows:
                affordable = max(1, _DRAFT_DRAWS // (1 + int(sample.values.isnan().sum())))
                estimate, rounds = em(estimate, draft, sample, held_out, min(rounds - 1, affordable)), 1
    elif has_closed_form(estimate.fitted):
        rounds = _MIXTURE_ROUNDS if is_exact(estimate.fitted, rows) else _TRAINED_ROUNDS
        if rounds == _MIXTURE_ROUNDS and Supply(rows).unseen:  # a little of the sample does the long creep
            estimate, rounds = em(estimate, spec, rows.sample(_CREEPING_ROWS), None, rounds), _PASSES
    else:  # training is dear, so untrained models find the components
        estimate, rounds = em(estimate, spec.untrained, rows, None, 0 if estimate.fitted.history else rounds), 1
    return em(estimate, spec, rows, held_out, rounds)._replace(is_final=True)


def started(estimate: Estimate, rows: Rows) -> Estimate:
    """With an untrained model, if it has none yet."""
    if estimate.model is not None:
        return estimate
    if rows.has_missing or estimate.completed is not None:
        return _available_cases(estimate, estimate.spec.untrained, rows, None)
    return estimate._replace(model=maximise(estimate.spec.untrained, rows, None, estimate.counts))


def drawn_rounds(rows: Rows) -> int:
    """EM forgets its start at the rate of the missing information, which is about the missing share of a column."""
    share = float(rows.values.isnan().sum(0).max()) / len(rows) if rows.has_missing else 0
    if share < _NEGLIGIBLE_SHARE:
        return 1
    return min(_TRAINED_ROUNDS, math.ceil(math.log(_NEGLIGIBLE_SHARE) / math.log(min(share, 0.99))))


def _complete_share(spec: Spec, rows: Rows) -> float:
    """Of the observed cells, those whose parents are all observed too."""
    assert spec.structure is not None
    is_missing = rows.sample(_FEWEST_DRAFT_ROWS).values.isnan().float()
    parents, children = index(spec.structure.edges, rows.device).T
    lacking = torch.zeros_like(is_missing).index_add_(1, children, is_missing[:, parents])
    return float(((lacking + is_missing) == 0).sum() / (1 - is_missing).sum())


def draft_rows(rows: Rows, spec: Spec) -> Rows:
    """Flexible factors have a dear E step, so all its rounds but the last use a sample, if that shows each column."""
    most = max(_FEWEST_DRAFT_ROWS, _DRAFT_CELLS // len(rows.schema))
    if len(rows) <= most or not spec.is_flexible(rows):
        return rows
    sample = rows.sample(most)
    varies, should_vary = (each.summary.high > each.summary.low for each in (sample, rows))
    is_enough = (~sample.values.isnan()).sum(0).min() >= _FEWEST_SHOWN and (varies == should_vary).all()
    return sample if is_enough else rows


def em(estimate: Estimate, spec: Spec, rows: Rows, held_out: Rows | None, rounds: int) -> Estimate:
    """At most `rounds` of EM, whose M step is to `spec`. If that has no structure, it is structural EM."""
    model, completed, search, drawn_held_out = estimate.fitted, estimate.completed, estimate.search, None
    searches, has_labels, is_rough = spec.structure is None, spec.has_labels(rows), spec.training.max_steps == 0
    is_new = spec.structure != model.structure or spec.is_all_logistic(rows)  # so the first round must happen
    is_solved = not is_new and spec.present is None and has_closed_form(model)
    exactly, trains = is_solved and is_exact(model, rows), not (is_solved or is_rough)
    supply, rows = Supply(rows), rows if exactly else rows.resident
    if exactly and rows.whole is None and not len(rows.schema.continuous):
        rows = distinct(rows)
    copies = 1 if is_rough or spec.is_all_logistic(rows) or rows.values.numel() * _COPIES > _COPIED_CELLS else _COPIES
    checks = None
    if trains and rounds > 2 and not is_new and (held_out is not None or can_split(rows)):
        checks = scored_part(split(rows, spec.seed)[1] if held_out is None else held_out)

    last, progress = -math.inf, _MIXTURE_PROGRESS * len(rows.schema) * rows.count
    if exactly and not has_labels:
        progress = _EXACT_PROGRESS * complexity(model.structure, rows.schema)
    for number in range(rounds):
        if (number or not is_new) and supply.processes.first(spec.is_late):
            break
        if exactly:
            if not last + progress < (last := _exact_round(model, rows, spec)):
                break
            continue
        is_last = number == rounds - 1
        if checks is not None and (spec.present is not None or not is_last):
            progress = _TRAINED_PROGRESS * max(1, rows.summary.has_missing.sum()) * (spec.present is None)
            if not last + progress < (last := supply.processes.first(mean_log_likelihood(model, checks))):
                if spec.is_draft or (spec.present is not None and not supply.unseen):
                    break
                is_last = True  # only the last round trains in full, and reads a stream through
        completed = draw(model, rows, completed, copies, has_labels)
        if trains and held_out is not None:
            drawn_held_out = draw(model, held_out, drawn_held_out, 1, has_labels)
        if searches:
            search = Search(completed, spec)
            if (structure := supply.processes.first(search.best(spec, model.structure))) == spec.structure:
                break
            spec = replace(spec, structure=structure)
        is_draft = spec.is_draft or not is_last
        updated = maximise(
            replace(spec, is_draft=is_draft) if spec.present is None else replace(spec, present=model),
            completed,
            drawn_held_out,
            supply=replace(supply, complete=partial(draw, model, labelled=has_labels), is_limited=not is_last),
        )
        if spec.present is not None or not (spec.is_late and model.history):  # cut short, a new one may be worse
            model = updated
        if is_last:
            break
    return Estimate(replace(estimate.spec, structure=spec.structure), model, completed, search)


def _exact_round(model: TreeDensity, rows: Rows, spec: Spec) -> float:
    """Update `model` in place, and give the log-likelihood that it had, less a constant."""
    view = model.factorisation()
    if len(rows.schema.continuous):
        expected = ExpectedRows(model, rows)
        for term in view.terms:
            solve(view, term, expected, rows.processes, spec.smoothing)
        rows.processes.add(expected.log_likelihood, expected.counts)
        set_mixing(model, expected.counts)
        return float(expected.log_likelihood)
    if (result := expected_counts(view, rows, spec)) is None:
        return -math.inf
    log_likelihood, counts = result
    for term, table in zip(view.terms, counts, strict=False):
        assert isinstance(term.factor, Table)
        term.factor.set_counts(table, spec.smoothing)
    set_mixing(model, counts[-1])
    return log_likelihood


def _available_cases(estimate: Estimate, spec: Spec, rows: Rows, held_out: Rows | None) -> Estimate:
    """Fit each node on the rows that show its family. Other cells are stand-ins, for nodes that have too few."""
    rows = rows.resident
    completed = draw_marginally(rows, rows) if estimate.completed is None else estimate.completed
    held_out = None if held_out is None else draw_marginally(held_out, rows)
    return estimate._replace(model=maximise(spec.on_available_cases, completed, held_out), completed=completed)
