"""`td.infer` against the NUTS of NumPyro and of Pyro, on posteriordb. Each run has a fresh process, and prints a line.

All work in float64 on one thread. Times include set-up and compilation, but not imports. Rates are per CPU second.
Effective draws are ArviZ's bulk estimate for the worst latent.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import arviz
import numpy as np
import pyro
import torch
from pyro.infer import MCMC, NUTS

from tree_density import infer

from .common import header, row
from .posteriors import posteriordb

CHAINS, DRAWS, BLOCK = 4, 1000, 10
NUMPYRO_WARM_UP, PYRO_WARM_UP = 500, 200
MOST_DENSE = 1000  # latents: warm-up has too few draws to estimate a larger mass matrix


class Clock:
    def __init__(self):
        self.began = time.process_time(), time.perf_counter()

    @property
    def cpu(self):
        return time.process_time() - self.began[0]

    def read(self):
        """CPU seconds, and wall-clock seconds."""
        return self.cpu, time.perf_counter() - self.began[1]


class Run(NamedTuple):
    latents: dict
    """(chains, draws, ...) arrays."""
    others: dict
    seconds: tuple
    gradients: int
    verdict: str


def size(model):
    return sum(site["value"].numel() for _, site in pyro.poutine.trace(model).get_trace().iter_stochastic_nodes())


def ours(name, folder, model, seed, cap):
    clock = Clock()
    result = infer(model, seed=seed, max_seconds=cap)
    seconds = clock.read()
    draws = {site: value.numpy() for site, value in result.get_samples(group_by_chain=True).items()}
    latents = {site: draws.pop(site) for site in result.latents}
    return Run(latents, draws, seconds, result.gradients, "converged" if result.converged else "not converged")


def numpyro_nuts(name, folder, model, seed, cap, dense=False):
    """Chains in turn, in compiled blocks so that the cap can stop them. All share one compilation,
    which makes this faster than NumPyro's own `MCMC.run`.
    """
    import jax
    import numpyro

    from .posteriors_numpyro import posterior

    jax.config.update("jax_enable_x64", True)
    kernel, clock = numpyro.infer.NUTS(posterior(name, folder), dense_mass=dense), Clock()

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, (state.z, state.num_steps, state.diverging)

    start = jax.jit(lambda key: kernel.init(key, NUMPYRO_WARM_UP, None, (), {}))
    advance = jax.jit(lambda state: jax.lax.scan(step, state, length=BLOCK))
    chains, gradients, divergences = [], 0, 0
    for key in jax.random.split(jax.random.key(seed), CHAINS):
        state, blocks = start(key), []
        for done in range(0, NUMPYRO_WARM_UP + DRAWS, BLOCK):
            state, (z, steps, diverging) = advance(state)
            gradients += int(np.asarray(steps).sum())
            if done >= NUMPYRO_WARM_UP:
                blocks.append(z)
                divergences += int(np.asarray(diverging).sum())
            if clock.cpu > cap:
                break
        if chains and len(blocks) * BLOCK < DRAWS:
            break  # an unfinished later chain is not charged for
        seconds, spent = clock.read(), (gradients, divergences)
        if not blocks:
            return Run({}, {}, seconds, gradients, "still warming up")
        chains.append({site: np.concatenate([block[site] for block in blocks]) for site in state.z})
        if clock.cpu * (1 + 1 / len(chains)) > cap:
            break
    free = {site: np.stack([chain[site] for chain in chains]) for site in state.z}
    constrain = jax.jit(jax.vmap(jax.vmap(kernel.postprocess_fn((), {}))))
    values = {site: np.asarray(v) for site, v in constrain(free).items()}
    return Run({site: values.pop(site) for site in free}, values, seconds, spent[0], f"{spent[1]} divergences")


def numpyro_dense(name, folder, model, seed, cap):
    if size(model) > MOST_DENSE:
        return Run({}, {}, (0.0, 0.0), 0, "too large")
    return numpyro_nuts(name, folder, model, seed, cap, dense=True)


def pyro_nuts(name, folder, model, seed, cap):
    """One chain under the JIT, with a dense mass matrix for up to 30 latents."""
    pyro.set_rng_seed(seed)
    kernel, draws = NUTS(model, full_mass=size(model) <= 30, jit_compile=True, ignore_jit_warnings=True), []
    clock = Clock()

    def keep(kernel, z, stage, _):
        if stage.startswith("Sample"):
            draws.append({site: kernel.transforms[site].inv(value).detach().numpy() for site, value in z.items()})
        if clock.cpu > cap:
            raise TimeoutError

    with contextlib.suppress(TimeoutError):
        MCMC(kernel, DRAWS, PYRO_WARM_UP, hook_fn=keep, disable_progbar=True).run()
    seconds = clock.read()
    if len(draws) < BLOCK:
        return Run({}, {}, seconds, 0, "still warming up")
    return Run({site: np.stack([draw[site] for draw in draws])[None] for site in draws[0]}, {}, seconds, 0, "")


SAMPLERS = {"ours": ours, "numpyro": numpyro_nuts, "numpyro_dense": numpyro_dense, "pyro": pyro_nuts}


def columns(sites):
    """One (chains, draws) array for each element."""
    return [x for value in sites for x in np.moveaxis(value.reshape(*value.shape[:2], -1), 2, 0)]


def largest_error(draws, path):
    """Of any mean or standard deviation against the reference draws, in standard errors of the difference."""
    reference = {site: value.reshape(10, 200, -1).astype(float) for site, value in np.load(path).items()}
    shared = [site for site in reference if site in draws]
    errors = []
    for pair in zip(columns(draws[s] for s in shared), columns(reference[s] for s in shared), strict=True):
        for a, b in pair, [(x - x.mean()) ** 2 for x in pair]:
            error = np.hypot(arviz.mcse(a, method="mean"), arviz.mcse(b, method="mean"))
            errors.append(abs(a.mean() - b.mean()) / error.item())
    return max(errors)


def report(name, folder, model, sampler, seed, cap):
    warnings.simplefilter("ignore")
    run = SAMPLERS[sampler](name, folder, model, seed, cap)
    if not run.latents:
        return row(name, sampler, seed, *run.seconds, *[""] * 5, run.verdict)
    least = min(float(arviz.ess(x, method="bulk")) for x in columns(run.latents.values()))
    reference = folder / "reference_draws.npz"
    error = largest_error(run.latents | run.others, reference) if reference.exists() else ""
    shape = " x ".join(map(str, next(iter(run.latents.values())).shape[:2]))
    per_gradients = 1000 * least / run.gradients if run.gradients else ""
    figures = *run.seconds, shape, round(least), least / run.seconds[0], per_gradients, error
    return row(name, sampler, seed, *figures, run.verdict)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samplers", nargs="*", help=f"any of {', '.join(SAMPLERS)} (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md for its layout")
    parser.add_argument("--only", nargs="+", help="names of posteriors")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cap", type=float, default=600, help="seconds for one run")
    options = parser.parse_args()
    if unknown := set(options.samplers) - set(SAMPLERS):
        parser.error(f"unknown sampler {', '.join(unknown)}")
    torch.set_default_dtype(torch.float64)
    root = options.data / "posteriordb"
    chosen = [entry for entry in posteriordb(root) if not options.only or entry[0] in options.only]
    torch.set_num_threads(1)
    os.environ |= {"NPROC": "1", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"}
    figures = "CPU s", "wall s", "draws", "least ESS", "a second", "per 1,000 gradients", "largest error", "verdict"
    header("posterior", "sampler", "seed", *figures)
    for seed, (name, folder, model), sampler in itertools.product(options.seeds, chosen, options.samplers or SAMPLERS):
        job = name, root / folder, model, sampler, seed, options.cap
        process = multiprocessing.get_context("fork").Process(target=report, args=job)  # so that no cache is warm
        process.start()
        process.join()


if __name__ == "__main__":
    main()
