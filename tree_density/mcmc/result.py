"""What `infer` returns: the draws, their summary, and the verdict."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..guide.auto_tree import AutoTree
from ..guide.sites import labels
from .chains import Run
from .convergence import MOST_R_HAT, Mixing
from .target import Target

_NAMED = 3  # sites, in a warning
_ROWS = 10  # of a large site, in the summary


class Draws(dict[str, Tensor]):
    """The latent sites. Deterministic sites are found by name too, but are not among the keys.

    `Predictive` fixes every site that it is given, so on new data it would otherwise keep their old values.
    """

    def __init__(self, latents: dict[str, Tensor], deterministic: dict[str, Tensor]) -> None:
        super().__init__(latents)
        self.deterministic = deterministic

    def __missing__(self, name: str) -> Tensor:
        return self.deterministic[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.deterministic

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self.deterministic.get(name, default))


class Summary(dict[str, dict[str, Tensor]]):
    """For each site, each statistic as a tensor of the site's shape. It prints as a table."""

    def __repr__(self) -> str:
        rows = [["", *next(iter(self.values()))]]
        for name, statistics in self.items():
            names, ess = labels(name, statistics["ess"].shape), statistics["ess"].flatten()
            worst = ess.nan_to_num(torch.inf).argsort()[:1].tolist()
            shown = sorted({*range(min(len(names), _ROWS)), *worst})
            for place in shown:
                *values, count, r_hat = (float(value.flatten()[place]) for value in statistics.values())
                rows.append([names[place], *(f"{value:#.4g}" for value in values), f"{count:.0f}", f"{r_hat:.3f}"])
            if len(shown) < len(names):
                rows.append([f"({len(names) - len(shown):,} more)"] + [""] * len(statistics))
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
        return "\n".join(line.rstrip() for line in lines)


class Inference:
    """Draws from a posterior.

    Attributes:
        converged: Whether every check passed.
        problems: A sentence for each that did not.
        latents: The names of the latent sites.
        divergences: How many of the draws' trajectories diverged.
        gradients: How many the chains took in all, with warm-up but not the guide's set-up.
    """

    def __init__(self, target: Target, run: Run, gradients: int, make_guide: Callable[[], AutoTree]) -> None:
        shape, self._make_guide, self._observed = run.points.transpose(0, 1).shape[:2], make_guide, target.observed
        values = target.values(run.points.transpose(0, 1).flatten(0, 1))
        self._values = {name: value.unflatten(0, shape) for name, value in values.items()}
        self._statistics = {name: value.T for name, value in run.statistics._asdict().items()}
        self.latents = [name for name in values if name not in target.deterministic]
        self.divergences, self.gradients = int(run.statistics.diverging.sum()), gradients
        self.problems = _problems(target, run)
        self.converged = not self.problems

    def get_samples(self, group_by_chain: bool = False) -> Draws:
        """Each site's draws, along a first axis, or along (chains, draws)."""
        values = {name: value if group_by_chain else value.flatten(0, 1) for name, value in self._values.items()}
        return Draws({name: values.pop(name) for name in self.latents}, values)

    def summary(self, prob: float = 0.9) -> Summary:
        """Means, standard deviations, medians, central intervals that hold `prob`, ESS and nested R-hat."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must be between 0 and 1, not {prob!r}")
        table = Summary()
        for name, value in self._values.items():
            if not value.numel():
                continue
            draws = value.reshape(*value.shape[:2], -1).transpose(0, 1)
            draws = draws if draws.is_floating_point() else draws.float()
            ordered = draws.flatten(0, 1).sort(0).values
            statistics = {"mean": ordered.mean(0), "std": ordered.std(0)}
            for level in (1 - prob) / 2, 0.5, (1 + prob) / 2:
                statistics[f"{100 * level:.3g}%"] = ordered[round(level * (len(ordered) - 1))].clone()
            statistics |= Mixing.of(draws)._asdict()
            table[name] = {key: statistic.view(value.shape[2:]) for key, statistic in statistics.items()}
        return table

    @cached_property
    def guide(self) -> AutoTree:
        """The guide as warm-up left it. Like any guide it keeps its parameters in the store, from its first use."""
        return self._make_guide()

    def to_arviz(self) -> Any:
        """The draws, the sampler's statistics and the observed data, for ArviZ."""
        try:
            import arviz
        except ImportError:
            raise ImportError('to_arviz needs ArviZ: pip install "tree-density[arviz]"') from None
        named: dict[str, dict[str, Any]] = {"posterior": self._values, "sample_stats": self._statistics}
        named["observed_data"] = self._observed
        groups: dict[str, Any] = {
            group: {name: torch.as_tensor(value).numpy(force=True) for name, value in values.items()}
            for group, values in named.items()
            if values
        }
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def __repr__(self) -> str:
        chains, draws = self._statistics["diverging"].shape
        verdict = "Converged." if self.converged else " ".join(["Not converged.", *self.problems])
        return f"{chains} chains of {draws:,} draws. {verdict}"


def _problems(target: Target, run: Run) -> list[str]:
    def worst(badness: Tensor, limit: float, figure: Tensor, form: str) -> str:
        """The sites that reach the `limit`, each by its worst element."""
        found = []
        for (site, bad), (_, values) in zip(target.split(badness), target.split(figure), strict=True):
            if len(bad) and bad[place := int(bad.argmax())] >= limit:
                found.append((float(bad[place]), f"{site.labels[place]!r} ({form.format(float(values[place]))})"))
        names = [text for _, text in sorted(found, reverse=True)]
        return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more sites" * (len(names) > _NAMED)

    problems, ess, r_hat = [], run.mixing.ess.nan_to_num(0), run.mixing.r_hat.nan_to_num(torch.inf, torch.inf)
    if sites := worst(r_hat, MOST_R_HAT, r_hat, "{:.3f}"):
        problems.append(f"The chains disagree: nested R-hat is over {MOST_R_HAT} at {sites}.")
    if sites := worst(-ess, -run.wanted, ess, "{:.0f}"):
        problems.append(f"There are fewer than {run.wanted:,} effective draws of {sites}.")
    if run.ending == "stuck":
        problems.append("Longer chains did not help: the posterior may have several modes, or be improper.")
    elif run.ending == "late":
        problems.append("Sampling was cut short by max_seconds.")
    if count := int(run.statistics.diverging.sum()):
        points = run.points.flatten(0, 1)
        shift = ((run.points[run.statistics.diverging].mean(0) - points.mean(0)) / points.std(0)).nan_to_num(0)
        sites = worst(shift.abs(), 0.7 * float(shift.abs().max()), shift, "{:+.1f} sd")
        problems.append(
            f"{count:,} of {len(points):,} trajectories diverged, from unusual values of {sites}: "
            "the posterior may have a narrow funnel or a hard edge there, which the draws miss."
        )
    return problems
