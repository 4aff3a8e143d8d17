"""How far to trust a guide, by the tail of its importance weights p / q (Yao, Vehtari, Simpson and Gelman, 2018)."""

import math
from dataclasses import dataclass

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

_GOOD, _USABLE = 0.5, 0.7


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """It prints a verdict. Where the model subsamples, there are no weights, and the last two figures are NaN."""

    elbo: float
    draws: int
    pareto_k: float = math.nan
    """The shape of the weights' tail. They have a variance below 0.5, and are of no use above 0.7."""
    effective_draws: float = math.nan
    """Kish's effective sample size of the weights."""

    @classmethod
    def of(cls, log_joint: Tensor, log_guide: Tensor, dtype: torch.dtype) -> "Diagnosis":
        """From log p(z, data) and log q(z) at draws from q, which were computed in `dtype`."""
        log_weights, count = (log_joint - log_guide).double().nan_to_num(-math.inf, math.inf, -math.inf), len(log_joint)
        elbo, largest = float(log_weights.mean()), log_weights.max()
        if not largest.isfinite():
            return cls(elbo, count, math.inf, 0.0)
        weights = (log_weights - largest).exp()
        effective = float(weights.sum().square() / weights.square().sum())
        tail = weights.topk(1 + int(min(count / 5, 3 * math.sqrt(count)))).values
        rounding = 16 * torch.finfo(dtype).eps * (log_joint.abs() + log_guide.abs() + 1).median()
        if -tail[-1].log() <= rounding:
            return cls(elbo, count, -math.inf, effective)
        # Weights that underflow beside the largest have a tail too heavy to fit.
        shape = fit_generalized_pareto((tail[:-1] - tail[-1]).cpu())[0] if tail[-1] > 0 else math.inf
        return cls(elbo, count, math.inf if math.isnan(shape) else shape, effective)

    @property
    def verdict(self) -> str:
        if math.isnan(self.pareto_k):
            return "The model subsamples, so the fit cannot be judged. Pass arguments that give it all the data."
        if not math.isfinite(self.elbo):
            return "Do not trust the fit: the model's density is zero or not finite at some of the guide's draws."
        if self.pareto_k < _GOOD:
            return "The fit is good: the guide is close to the posterior, in the mode that it found."
        if self.pareto_k < _USABLE:
            return "The fit is usable, but the posterior has heavier tails than the guide."
        return "Do not trust the fit's uncertainties without a check by MCMC: the guide misses part of the posterior."

    def __repr__(self) -> str:
        weights = f", Pareto k {self.pareto_k:.2f}, {self.effective_draws:,.0f} effective draws of {self.draws:,}"
        return f"ELBO {self.elbo:.2f}{'' if math.isnan(self.pareto_k) else weights}. {self.verdict}"
