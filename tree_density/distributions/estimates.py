"""Expectations by Monte Carlo, with their standard errors and unbiased gradients."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..randomness import foreign_draws
from ..tensors import per_chunk, spans, whole_number

Estimate = Tensor | tuple[Tensor, Tensor]
_DRAWS = 10_000


def expectation(
    g: Distribution, function: Callable[[Tensor], Tensor], num_samples: int | None
) -> tuple[Tensor, Tensor]:
    """The mean of `function` under `g`, and its standard error. By default a batch shares 10,000 draws."""
    count = max(16, _DRAWS // g.batch_shape.numel()) if num_samples is None else num_samples
    step = per_chunk(g.batch_shape.numel() * g.event_shape.numel(), torch.device("cpu"), 1 << 22)
    values, log_densities = [], []
    for span in spans(count, step):
        shape = torch.Size([span.stop - span.start])
        with foreign_draws():
            draws = g.rsample(shape) if g.has_rsample else g.sample(shape)
        values.append(function(draws))
        if not g.has_rsample and torch.is_grad_enabled() and _has_density(g):
            log_densities.append(g.log_prob(draws))
    value = torch.cat(values)
    mean, error = value.mean(0), value.detach().std(0) / math.sqrt(count)
    if log_densities and (log_density := torch.cat(log_densities)).requires_grad:
        # Draws that are not differentiable pass on their gradient by the score function.
        advantage = (value - mean).detach().nan_to_num(0, 0, 0)
        mean = mean + (advantage * (log_density - log_density.detach())).sum(0) / (count - 1)
    return mean, error.where(mean.isfinite(), 0)


def _has_density(g: Distribution) -> bool:
    return type(g).log_prob is not Distribution.log_prob


def settle(
    exact: Tensor | None,
    g: Distribution,
    function: Callable[[Tensor], Tensor],
    num_samples: int | None,
    return_error: bool,
) -> Estimate:
    """`exact` with an error of zero if there is one, and otherwise an estimate."""
    if num_samples is not None:
        whole_number(num_samples, "num_samples", least=2)
    value, error = expectation(g, function, num_samples) if exact is None else (exact, torch.zeros_like(exact))
    return (value, error) if return_error else value
