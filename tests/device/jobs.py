"""The public calls on the simulated device. `python -m tests.device.jobs NAME...` runs those functions."""

import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.device import simulation
from tests.helpers import chain, code_chain, gaussian_chain, mixed_rows, with_gaps
from tree_density.mcmc import hmc


def steps(count):
    return td.Training(max_steps=count, progress=False)


def cost(job):
    before = simulation.counts.copy()
    job()
    return simulation.counts - before


def fits(device):
    codes, numbers, mixed = code_chain(600, [2, 3, 2, 4]), gaussian_chain(300, 4), mixed_rows(300)
    for x, options in [
        (codes, {}),
        (codes, {"max_parents": 2, "weights": torch.rand(600)}),
        (with_gaps(codes.float(), 0.1), {}),
        (numbers, {"factor": "gaussian", "max_parents": 2}),
        (with_gaps(numbers, 0.1), {"factor": "gaussian"}),
    ]:  # closed forms, which must equal the host's
        remote, host = td.fit(x, device=device, **options), td.fit(x, **options)
        assert_close(remote().log_prob(x).cpu(), host().log_prob(x), atol=1e-3, rtol=1e-3)
    for x, options in [
        (codes, {"components": 3, "discrete_factor": "logistic", "max_parents": 2}),
        (numbers, {"factor": "neural", "components": 2, "context": torch.randn(300, 1)}),
        (numbers.round(), {"domains": td.Domain(step=1, atoms=[0])}),
        (with_gaps(mixed[:, :3], 0.02), {"max_parents": 2}),
    ]:
        model = td.fit(x.to(device), training=steps(3), **options)
        assert model.loc.device == device and model(options.get("context")).sample().isfinite().all()
    assert td.fit(list(codes.to(device).split(100))).loc.device == device
    td.train(model := td.TreeDensity(chain(4)).to(device), numbers, training=steps(3))
    assert td.relative_entropy(
        td.approximate(model(), factor="gaussian", num_samples=300)(), model(), num_samples=50
    ).isfinite()
    assert td.chow_liu(td.mutual_information(numbers.to(device))) == td.chow_liu(td.mutual_information(numbers))
    td.report(model, numbers.to(device))


def queries(device):
    x = mixed_rows(300)
    incomplete = with_gaps(x[:6], 0.3)
    for structure in chain(4), [*chain(4), (0, 2), (1, 3)]:
        model = td.fit(x, structure=structure, training=steps(0))
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder) / "model")
            host, remote = (
                each().with_tolerance(0.05) for each in (model, td.load(Path(folder) / "model", device=device))
            )
            assert_close(remote.log_prob(incomplete.to(device)).cpu(), host.log_prob(incomplete), atol=0.2, rtol=0)
            given = remote.condition(incomplete.to(device))
            assert_close(given.mean.cpu(), host.condition(incomplete).mean, atol=0.3, rtol=0)
            assert given.sample((2,)).device == given.marginal(1).mean.device == device
    deep = td.fit(numbers := gaussian_chain(300, 8).exp(), structure=chain(8), training=steps(0))
    rows = with_gaps(numbers[:6], 0.3)
    expected = deep().log_prob(rows)  # a device places the grids of a deep tree in its own way
    assert_close(deep.to(device)().log_prob(rows.to(device)).cpu(), expected, atol=0.02, rtol=0)
    frame = pd.DataFrame(with_gaps(x, 0.05).numpy(), columns=list("abcd"))
    table = td.fit_table(frame, max_parents=1, device=device, training=steps(3))
    assert table.impute(frame[:20]).notna().all(axis=None) and len(table.score(frame[:20])) == 20
    assert (table.sample(5, given={"a": 1}, with_missing=True)["a"] == 1).all() and table.query("b")["std"] > 0


def tf32(device):
    x, codes = gaussian_chain(500, 3, dtype=torch.float32), code_chain(600, [3, 4, 3, 5]).float()
    x = torch.cat([x, x[:, :1] + 0.7 * x[:, 1:2] + 1e-3 * torch.randn(500, 1)], 1)

    def answers():
        gaussian, tables = td.fit(x, factor="gaussian", max_parents=2, device=device), td.fit(codes, device=device)
        mixture = td.fit(codes, components=2, structure=chain(4), training=td.Training(max_seconds=0)).to(device)
        scores = gaussian().log_prob(x), tables().log_prob(incomplete), mixture().log_prob(codes)
        return [
            each.cpu()
            for each in (*scores, tables().mean, td.mutual_information(x[:, :3].to(device), estimator="gaussian"))
        ]

    incomplete = with_gaps(codes[:50], 0.5)
    expected = answers()
    torch.backends.cuda.matmul.allow_tf32 = True
    found = answers()
    torch.backends.cuda.matmul.allow_tf32 = False
    assert_close(found[0], expected[0], atol=2e-3, rtol=0)
    assert_close(found[1:], expected[1:], atol=1e-5, rtol=0)


def memory(device):
    x = gaussian_chain(2000, 4, dtype=torch.float32).to(device)
    model = td.fit(x, training=steps(0))
    before = model().log_prob(x).cpu()
    simulation.limits["bytes"] = 2 * x.nbytes
    for job, advice in [
        (lambda: td.train(model, x), "batch_size"),
        (lambda: model().sample((10_000,)), "fewer rows"),
        (lambda: model().log_prob(x), "fewer rows"),
    ]:
        with pytest.raises(torch.cuda.OutOfMemoryError, match=advice):
            job()
    simulation.limits["bytes"] = math.inf
    assert torch.equal(model().log_prob(x).cpu(), before)


def guide(device):
    y = gaussian_chain(1, 20, dtype=torch.float32)[0].to(device)
    zero, one = y.new_zeros(()), y.new_ones(())

    def model():
        scale = pyro.sample("scale", dist.LogNormal(zero, one))
        z = pyro.sample("z", dist.Normal(torch.zeros_like(y), 3 * one).to_event(1))
        pyro.factor("walk", dist.Normal(z[:-1], scale).log_prob(z[1:]).sum())
        pyro.sample("y", dist.Normal(z, one).to_event(1), obs=y)

    auto = td.AutoTree(model, setup_rounds=2)
    assert pyro.infer.SVI(model, auto, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO()).step() < 100
    assert auto.median()["z"].device == device


def posterior(device):
    def model(y, one):
        z = pyro.sample("z", dist.Normal(0 * y, one).to_event(1))
        pyro.sample("y", dist.Normal(z, one).to_event(1), obs=y)

    leapfrog, waits = hmc.leapfrog, []

    def counted(*args):
        before, result = simulation.counts["waits"], leapfrog(*args)
        waits.append(simulation.counts["waits"] - before)
        return result

    with mock.patch.object(hmc, "leapfrog", counted), pytest.warns(UserWarning, match="max_seconds"):
        result = td.infer(model, (torch.tensor([2.0, -4.0]), torch.ones(())), seed=0, device=device, max_seconds=1e-9)
    assert waits and not any(waits), "a trajectory waits for the device"
    assert result.summary()["z"]["mean"].device == device


def budgets(device):
    x, codes = gaussian_chain(400, 10, dtype=torch.float32).to(device), code_chain(600, [2] * 10).to(device)
    for data, options in (x, {}), (x, {"factor": "neural"}), (codes, {"discrete_factor": "logistic", "components": 4}):
        short, long = (cost(lambda n=n: td.fit(data, training=steps(n), **options)) for n in (8, 16))  # noqa: B023
        if data is x:  # a logistic fit of so few steps checks at every one
            assert long["waits"] == short["waits"], "a training step waits for the device"
            assert long["launches"] - short["launches"] < 8 * 200
    assert cost(lambda: td.fit(codes))["launches"] < 300
    shallow, deep = (td.TreeDensity(chain(size)).to(device) for size in (10, 30))
    for job, launches_a_level in [
        (lambda model: model().sample((50,)), 165),
        (lambda model: model().rsample((50,)).sum().backward(), 170),
        (lambda model: model().log_prob(model.loc.expand(50, -1)), 0.1),
    ]:
        few, many = cost(lambda: job(shallow)), cost(lambda: job(deep))  # noqa: B023
        assert many["waits"] == few["waits"], "a level waits for the device"
        assert many["launches"] - few["launches"] < 20 * launches_a_level, (many, few)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    simulated = simulation.install()
    for name in sys.argv[1:]:
        globals()[name](simulated)
