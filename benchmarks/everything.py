"""Every feature through every interface at three sizes, beside the fastest peer or the bare matrix product."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import tree_density as td

from .common import QUIET, arguments, header, planted_codes, planted_values, row, timed
from .queries import with_missing

SIZES = (300, 6), (8000, 24), (80_000, 24)
COLUMNS = [f"{rows:,} x {size}" for rows, size in SIZES]
warnings.simplefilter("ignore")


def best_time(job):
    seconds = timed(job)[1]
    return seconds if seconds > 1 else min(seconds, timed(job, 3)[1])


def report(cases):
    """`cases(rows, size)` maps each job's name to its function, and perhaps to a peer's name and function."""
    header("job", *COLUMNS, "peer", "its time over ours")
    results = {}
    for rows, size in SIZES:
        torch.manual_seed(rows)
        for name, (job, *peer_job) in cases(rows, size).items():
            ours = best_time(job)
            results.setdefault(name, []).append(
                (ours, peer_job and peer_job[0], peer_job and best_time(peer_job[1]) / ours)
            )
    for name, sizes in results.items():
        ratios = ", ".join(f"{ratio:.2g}" if ratio < 10 else f"{ratio:.0f}" for _, _, ratio in sizes if ratio)
        row(
            name,
            *(f"{1000 * seconds:,.1f}" if seconds < 0.1 else f"{1000 * seconds:,.0f}" for seconds, _, _ in sizes),
            sizes[0][1] or "",
            ratios,
        )


def frame_of(rows, size):
    """Numbers with curved links, and a category in every third column."""
    data = pd.DataFrame(planted_values(rows, size, ("linear", "variance", "periodic"))[0].numpy()).round(3)
    for name in data.columns[::3]:
        data[name] = pd.cut(data[name], [-99, -0.7, 0, 0.7, 99], labels=list("abcd")).astype(str)
    return data.rename(columns="c{}".format)


@torch.no_grad()
def tensors(options):
    """milliseconds. Incomplete rows lack a tenth of their cells, and flows are asked about a tenth as many"""
    from .binary import deeprob_fit

    def cases(rows, size):
        codes, values = (
            planted_codes(rows, size).to(options.device),
            planted_values(rows, size, ("linear", "quadratic"))[0].to(options.device),
        )
        floats, product = codes.float().cpu().numpy(), ("x.T @ x", lambda: values.T @ values)
        peer, blank, incomplete = deeprob_fit(floats), floats * float("nan"), with_missing(codes, 0.1).cpu().numpy()
        jobs = {
            "information, codes": (lambda: td.mutual_information(codes), *product),
            "information, numbers": (lambda: td.mutual_information(values),),
            "search, 3 parents, codes": (lambda: td.learn_structure(codes, max_parents=3),),
            "search, 3 parents, Gaussian": (lambda: td.learn_structure(values, max_parents=3, factor="gaussian"),),
            "fit, tables": (lambda: td.fit(codes), "deeprob-kit", lambda: deeprob_fit(floats)),
            "fit, Gaussian": (lambda: td.fit(values, factor="gaussian"), *product),
            "fit, neural": (lambda: td.fit(values, factor="neural", training=QUIET),),
            "fit, flow": (lambda: td.fit(values, training=QUIET),),
            "fit, 4 Gaussian components": (lambda: td.fit(values, factor="gaussian", components=4),),
        }
        counts, low = values.mul(3).round(), values.new_full((size,), torch.nan)
        low[::4] = 0.5
        jobs["fit, flow on a grid"] = (lambda: td.fit(counts, domains=td.Domain(step=1), training=QUIET),)
        jobs["fit, flow, incomplete rows"] = (lambda: td.fit(with_missing(values, 0.1), training=QUIET),)
        peer_jobs = {
            "score": lambda: peer.log_likelihood(floats),
            "sample": lambda: peer.sample(blank),
            "score incomplete rows": lambda: peer.log_likelihood(incomplete),
            "mode of missing cells": lambda: peer.mpe(incomplete),
        }
        models = {
            "tables": td.fit(codes),
            "Gaussian": td.fit(values, factor="gaussian"),
            "flow": td.fit(values, training=QUIET),
        }
        for kind, model in models.items():
            x = codes if kind == "tables" else values
            partial = with_missing(x[: rows // (10 if kind == "flow" else 1)], 0.1)
            calls = {
                "score": lambda m=model, x=x: m().log_prob(x),
                "sample": lambda m=model: m().sample((rows,)),
                "score incomplete rows": lambda m=model, x=partial: m().log_prob(x),
                "mode of missing cells": lambda m=model, x=partial: m().condition(x).mode,
            }
            jobs |= {
                f"{name}, {kind}": (job, *(("deeprob-kit", peer_jobs[name]) if kind == "tables" else ()))
                for name, job in calls.items()
            }
        flow = models["flow"]
        return jobs | {
            "rsample and backward, flow": (torch.enable_grad()(lambda: flow().rsample((rows,)).sum().backward()),),
            "a range, flow": (lambda: flow().log_prob_between(low, low + 1),),
        }

    report(cases)


def tables(options):
    """milliseconds with a tree of flows. A tenth of the rows are imputed, and a hundredth get surprises"""
    with tempfile.TemporaryDirectory() as folder:
        path, model_path = Path(folder) / "rows.csv", Path(folder) / "model"

        def command(*words):
            return lambda: subprocess.run(
                [sys.executable, "-m", "tree_density", *words], check=True, capture_output=True
            )

        def cases(rows, size):
            data = frame_of(rows, size)
            model, partial = (
                td.fit_table(data, max_parents=1, training=QUIET),
                data.head(rows // 10).mask(lambda rows: torch.rand(rows.shape).numpy() < 0.1),
            )
            data.to_csv(path, index=False)
            bare = (
                "import torch, pyro",
                lambda: subprocess.run([sys.executable, "-c", "import torch, pyro"], check=True),
            )
            return {
                "fit_table, a tree": (
                    lambda: td.fit_table(data, max_parents=1, training=QUIET, device=options.device),
                ),
                "score": (lambda: model.score(data),),
                "sample": (lambda: model.sample(rows),),
                "sample, given a cell": (lambda: model.sample(rows, {"c1": 0.5}),),
                "impute": (lambda: model.impute(partial),),
                "query": (lambda: model.query("c2", {"c0": "a"}),),
                "sample, with missing cells": (lambda: model.sample(rows, with_missing=True),),
                "probability": (
                    lambda: model.probability({"c1": slice(0, 1), "c2": slice(0.5, None)}, {"c0": ["a", "b"]}),
                ),
                "surprise": (lambda: model.surprise(data.head(rows // 100)),),
                "save": (lambda: model.save(model_path),),
                "load": (lambda: td.load(model_path),),
                "import, and reach td.fit": (
                    lambda: subprocess.run([sys.executable, "-c", "from tree_density import fit"], check=True),
                    *bare,
                ),
                "command: --help": (command("--help"),),
                "command: fit a tree": (command("fit", path, "--max-parents", "1", "-o", model_path),),
                "command: score": (command("score", model_path, path),),
                "command: sample": (command("sample", model_path, "-n", str(rows)),),
            }

        report(cases)


def guide(options):
    """milliseconds for 50 steps of SVI on a random walk with as many latents as the size has rows"""

    def cases(rows, _):
        y = torch.randn(rows, device=options.device).cumsum(0)

        def model():
            z = pyro.sample("z", dist.Normal(torch.zeros_like(y), 100).to_event(1))
            pyro.factor("walk", -0.5 * z.diff().square().sum() - 0.5 * (z - y).square().sum())

        def steps(make):
            svi = pyro.infer.SVI(model, make(model), pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
            svi.step()
            return lambda: [svi.step() for _ in range(50)]

        pyro.clear_param_store()
        return {"AutoTree": (steps(td.AutoTree), "AutoNormal", steps(pyro.infer.autoguide.AutoNormal))}

    report(cases)


if __name__ == "__main__":
    arguments(__doc__, {"tensors": tensors, "tables": tables, "guide": guide}, data=False)
