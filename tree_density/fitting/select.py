"""Replacing each "auto" of a spec by the choice under which held-out rows are most likely."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..data.copies import distinct
from ..data.rows import Rows
from ..factors.gaussian import LinearGaussian
from ..search.constraints import chosen_part
from .autoregressive import autoregressive, may_be_autoregressive
from .continuous_mixture import FEATURES
from .em import Estimate, converge, draft_rows, drawn_rounds, em, started
from .expect import is_exact
from .holdout import LARGE_GAIN, beats, can_split, log_likelihoods, scored_part, split
from .initialise import initialise
from .selection_bias import against_selection_bias
from .spec import Spec

PARENTS = (1, 2, 4, 8, 16)
_COMPONENTS, _MANY_COMPONENTS = (2, 4, 8, 16, 32), (64, 256)
_ROWS_A_COMPONENT = 10
_FEWEST_FOR_LOGISTIC = 500  # rows
_SMALL_CELLS = 1 << 17  # beyond this, a continuous mixture beats the few components that EM can afford
_VAST_CELLS = 1 << 23  # beyond this, only the richest candidate is worth its time
_AMPLE_ROWS = 4000  # with more, a few components add nothing to an autoregressive model
_RANKING_ROUNDS = 4
_MANY_PARENTS = 5
_PARENTS_IF_MISSING = 6  # each one more makes the groups of missing cells larger, and every query dearer


class _Scored(NamedTuple):
    estimate: Estimate
    scores: Tensor


class Judge:
    """Candidates are fitted to its `rows`, and compared on its `held_out` ones."""

    def __init__(self, rows: Rows, validation: Rows | None, spec: Spec) -> None:
        if validation is None:
            rows, validation = split(rows, spec.seed)
            rows = rows.weighty()
        self.rows, self.held_out, self.spec = rows.resident, validation, spec
        self.checks = scored_part(validation, spec.family is LinearGaussian)

    def scored(self, estimate: Estimate) -> _Scored:
        return _Scored(estimate, log_likelihoods(estimate.fitted, self.checks))

    def ranked(self, estimate: Estimate) -> _Scored:
        """A quick score: that of the untrained model, after a little EM."""
        estimate, spec = started(estimate, self.rows), estimate.spec.untrained
        if self.rows.has_missing or spec.components > 1:
            rounds = _RANKING_ROUNDS if is_exact(estimate.fitted, self.rows) else int(drawn_rounds(self.rows) > 1)
            estimate = em(estimate, spec, self.rows, None, rounds)
        return self.scored(estimate)

    def finished(self, estimate: Estimate) -> _Scored:
        return self.scored(converge(estimate, self.rows, self.held_out))

    def drafted(self, estimate: Estimate) -> _Scored:
        """`finished`, with brief training."""
        draft, scores = self.finished(estimate._replace(spec=replace(estimate.spec, is_draft=True)))
        return _Scored(draft._replace(spec=estimate.spec), scores)

    def best(self, candidates: Iterable[_Scored], margin: float) -> _Scored:
        """Of ever more complex candidates, the last that beats the simpler ones by `margin` standard errors.

        The search ends at the deadline, or with a third or later candidate that is no better than the one before.
        """
        candidates, size = iter(candidates), len(self.rows.schema)
        chosen = next(candidates)
        record, previous = chosen.scores, None
        while not self.spec.is_late and (candidate := next(candidates, None)) is not None:
            if beats(candidate.scores, record, margin, size):
                chosen, record = candidate, candidate.scores if beats(candidate.scores, record, 0, size) else record
            elif previous is not None and not beats(candidate.scores, previous, max(0, margin), size):
                break
            previous = candidate.scores
        return chosen

    def networks(self, spec: Spec) -> Iterator[_Scored]:
        """Double the limit on parents, until no node uses it all."""
        least, earlier = spec.fewest_parents(self.rows), None
        for limit in least, *(limit for limit in PARENTS if limit > least):
            estimate = initialise(replace(spec, max_parents=limit), self.rows, earlier, tries=1)
            if earlier is not None and estimate.spec.structure == earlier.spec.structure:
                return
            yield (scored := self.ranked(estimate))
            earlier = scored.estimate
            if chosen_part(earlier.fitted.structure, self.rows.schema).max_parents < limit:
                return

    def mixtures(self, spec: Spec, single: _Scored) -> Iterator[_Scored]:
        """`single`, and then twice as many components each time."""
        yield single
        structure, is_dear = spec.structure, spec.max_parents > 1 and len(self.rows.schema.continuous)
        counts = [count for count in _COMPONENTS if count * _ROWS_A_COMPONENT <= self.rows.count]
        if _is_plentiful(spec, self.rows):
            counts += _MANY_COMPONENTS
        for count in counts:
            reused = structure if is_dear and count not in (2, 8) else spec.structure
            estimate = initialise(replace(spec, components=count, structure=reused), self.rows, tries=1)
            structure = estimate.spec.structure
            yield self.ranked(estimate)


def select(spec: Spec, rows: Rows, validation: Rows | None) -> Estimate:
    """The best candidate, initialised on `rows`. It is final if the comparison has already fitted it in full."""
    logistic, may_be_logistic = replace(spec, discrete_factor="logistic"), _may_be_logistic(spec, rows)
    if spec.is_all_logistic(rows) or (may_be_logistic and _needs_decoder(spec, rows)):
        return initialise(logistic, rows.resident)
    chooses_parents, fixed = spec.max_parents == "auto", None
    if not chooses_parents and spec.components != "auto":
        fixed = initialise(spec, rows)
        if not (may_be_logistic and rows.processes.first(_outgrows_tables(fixed, spec, rows))):
            return fixed
    is_rich = may_be_autoregressive(spec, rows)
    if is_rich and rows.values.numel() > _VAST_CELLS:
        return initialise(autoregressive(spec, rows.resident, None), rows.resident)
    if may_be_logistic and chooses_parents and spec.components == "auto" and rows.values.numel() > _VAST_CELLS:
        return initialise(logistic, rows.resident)
    single_spec = replace(
        spec, components=1, max_parents=spec.fewest_parents(rows) if chooses_parents else spec.max_parents
    )
    if validation is None and not can_split(rows):
        return initialise(
            single_spec if spec.components == "auto" else replace(single_spec, components=spec.components), rows
        )

    is_flexible, is_large = spec.is_flexible(rows), rows.count > _AMPLE_ROWS and rows.values.numel() > _SMALL_CELLS
    is_single = spec.components == 1 or (spec.components == "auto" and is_large)
    if chooses_parents and is_flexible and is_single and drawn_rounds(rows) > 1:
        # Each candidate would need its own E step, and the largest nearly always wins. The penalty still prunes it.
        network = replace(single_spec, max_parents=max(_PARENTS_IF_MISSING, single_spec.max_parents))
        if is_large and spec.constraints is None:
            network = replace(network, constraints=against_selection_bias(rows, is_thrifty=True))
        return initialise(network, draft_rows(rows, spec), tries=1 if is_large else min(2, drawn_rounds(rows) - 1))

    if chooses_parents and spec.components == 1 and rows.values.numel() > _VAST_CELLS:
        # Each candidate is a search. A link that so many rows cannot show is worth next to nothing.
        judge = Judge(rows.sample(max(_AMPLE_ROWS, _VAST_CELLS // len(rows.schema))), validation, spec)
        found = judge.best(judge.networks(single_spec), -2 if is_flexible else 1).estimate.fitted.structure
        limit = rows.processes.first(max(single_spec.max_parents, chosen_part(found, rows.schema).max_parents))
        return select(replace(spec, max_parents=limit), rows, validation)

    judge = Judge(rows, validation, spec)
    is_ample = is_rich and judge.rows.count > _AMPLE_ROWS
    if is_ample and spec.components == "auto" and judge.rows.values.numel() > _SMALL_CELLS:
        return converge(initialise(autoregressive(spec, judge.rows, None), judge.rows), judge.rows, judge.held_out)
    if chooses_parents:
        # An untrained start is blind to curved links, so flexible factors get the larger structure if in doubt.
        single = judge.best(judge.networks(single_spec), -2 if is_flexible else 0)
    else:
        single = judge.ranked(initialise(single_spec, judge.rows))
    chosen = chosen_part(single.estimate.fitted.structure, rows.schema)
    limit = max(1, chosen.max_parents) if chooses_parents else spec.max_parents
    if spec.components not in (1, "auto"):
        return initialise(replace(spec, max_parents=limit), rows)

    finalists, tables = [single.estimate], replace(spec, max_parents=limit)
    wants_decoder = may_be_logistic and spec.components == "auto"
    is_affordable = judge.rows.values.numel() < _SMALL_CELLS or _is_plentiful(tables, judge.rows)
    if spec.components == "auto" and (is_affordable or not wants_decoder) and not is_ample:
        mixture = judge.best(judge.mixtures(tables, single), 1).estimate
        finalists += [] if mixture is single.estimate else [mixture]
        wants_decoder = wants_decoder and not _is_enough(mixture.spec.components, judge.rows)
    if not spec.is_late and (wants_decoder or (may_be_logistic and _outgrows_tables(single.estimate, spec, rows))):
        finalists.append(initialise(logistic, judge.rows, single.estimate))
    elif fixed is not None:
        return fixed
    winner = judge.best(map(judge.finished, finalists), 1).estimate if len(finalists) > 1 else single.estimate
    if is_rich and not spec.is_late:
        rich = initialise(autoregressive(spec, judge.rows, single.estimate.search), judge.rows)
        is_refitted = spec.components == 1 and validation is None and not is_ample
        trials = map(judge.drafted if is_refitted else judge.finished, [winner, rich])
        # The best fit is for drawing rows, and weak links that a score cannot resolve still shape regressions on them.
        best = judge.best(trials, -2 if spec.components == "auto" else 1).estimate
        if best.spec.structure == rich.spec.structure:  # few rows are all needed for the closed-form start
            return best if is_ample or validation is not None or spec.is_late else initialise(rich.spec, rows.resident)
        winner = best
    return _on_all_rows(winner, replace(winner.spec, structure=spec.structure), rows, validation is not None, fixed)


def _on_all_rows(winner: Estimate, spec: Spec, rows: Rows, has_seen_all: bool, fixed: Estimate | None) -> Estimate:
    """The held-out rows have done their work, so now they are fitted too. `spec` leaves the structure open again."""
    is_single = spec.components == 1 and not spec.is_all_logistic(rows)
    if rows.whole is not None:  # a single model can use more than the sample, if every process agrees on it
        if (limit := rows.processes.first(spec.max_parents if is_single else None)) is not None:
            return fixed or initialise(replace(spec, max_parents=limit, components=1, discrete_factor="table"), rows)
        rows = rows.resident
    if spec.is_all_logistic(rows) or (winner.is_final and (has_seen_all or spec.is_late)):
        return winner
    if has_seen_all and not (is_single and rows.has_missing):
        return winner
    winner = Estimate(winner.spec, winner.model)
    return (fixed or initialise(spec, rows, winner, tries=2)) if is_single else winner


def _may_be_logistic(spec: Spec, rows: Rows) -> bool:
    """Whether the options allow logistic factors, and the rows can support the weights of their decoder."""
    levels = rows.schema.array
    if spec.discrete_factor != "auto" or spec.smoothing is not None or not levels.all() or len(levels) < 3:
        return False
    return rows.count >= _FEWEST_FOR_LOGISTIC and (levels - 1).sum() * levels.mean() * FEATURES <= 4 * rows.count * len(
        levels
    )


def _needs_decoder(spec: Spec, rows: Rows) -> bool:
    """Whether a decoder has fewer parameters than the components' tables, which would lose over 0.1 nats to noise."""
    if spec.components == "auto" or spec.components < FEATURES:
        return False
    return spec.max_parents not in (0, 1) or _noise(spec.components, rows) > 0.1


def _is_plentiful(spec: Spec, rows: Rows) -> bool:
    """Whether discrete rows can support hundreds of free trees, and repeat so often that EM on them is cheap."""
    if spec.max_parents > 1 or len(rows.schema.continuous) or rows.context is not None:
        return False
    return _noise(_MANY_COMPONENTS[-1], rows) < 0.05 and distinct(rows).values.numel() < 2 * _SMALL_CELLS


def _is_enough(components: int, rows: Rows) -> bool:
    """Whether the ladder ended for want of structure, not of rows. A decoder would then find no more."""
    return components != _COMPONENTS[-1] and _noise(2 * components, rows) < LARGE_GAIN * len(rows.schema)


def _noise(components: int, rows: Rows) -> float:
    """The nats a row that a mixture of trees loses to estimation: half its parameters, over the rows."""
    levels = rows.schema.array
    return float(components * (levels - 1).sum() * levels.mean() / (2 * rows.count))


def _outgrows_tables(estimate: Estimate, spec: Spec, rows: Rows) -> bool:
    """Whether some table is too large for the rows, or so large that its cost may have kept a parent out."""
    structure, levels = estimate.spec.structure, rows.schema.array
    if structure is None or spec.components != 1 or rows.context is not None:
        return False
    if estimate.search is not None:
        limit = math.inf if spec.max_parents == "auto" else spec.max_parents
        return levels.max() == 2 and any(_MANY_PARENTS <= len(found) < limit for found in structure.parents)
    return any(
        len(found) > 4 and np.prod(levels[list(found)], dtype=float) > rows.count / 20 for found in structure.parents
    )
