import sys
import time

import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.helpers import START, chain, code_chain, gaussian_chain, mean_score, with_gaps
from tree_density.fitting import continuous_mixture, train


class Clock(torch.overrides.TorchFunctionMode):
    """Counts the calls to torch: a measure of work that is the same on any machine."""

    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **(kwargs or {}))


def parabola(rows):
    x = torch.randn(rows, 2)
    return torch.stack([x[:, 0], x[:, 0] ** 2 + 0.3 * x[:, 1]], 1)


def test_training_starts_from_the_closed_form():
    x = parabola(2000)
    start = td.fit(x, factor="neural", structure=[(0, 1)], training=START)
    assert mean_score(start, x) == pytest.approx(mean_score(td.fit(x, factor="gaussian"), x), abs=2e-3)


def test_best_held_out_state_is_restored():
    x, flipped = parabola(1000), parabola(500) * torch.tensor([1, -1]) + torch.tensor([0, 2])
    options = {"factor": "neural", "structure": [(0, 1)]}
    start = mean_score(td.fit(x, training=START, **options), flipped)
    assert mean_score(td.fit(x, validation=flipped, **options), flipped) >= start


@pytest.mark.parametrize("factor", ["neural", "flow"])
@pytest.mark.parametrize("rate", [10.0, 1e30])
def test_divergence_returns_a_finite_state(factor, rate):
    x = parabola(500)
    model = td.fit(x, factor=factor, training=td.Training(learning_rate=rate, max_steps=60))
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert mean_score(model, x) > mean_score(td.fit(x, factor=factor, training=START), x) - 0.01


def test_a_factor_that_is_never_finite_raises():
    class Broken(td.Factor):
        def __init__(self, shape):
            super().__init__(shape)
            self.scale = torch.nn.Parameter(-torch.ones(shape.nodes, 1))

        def forward(self, given):
            return torch.distributions.Normal(0, self.scale, validate_args=False)

    with pytest.raises(ValueError, match="Broken never gave"):
        td.fit(parabola(100), factor=Broken, training=td.Training(max_steps=5))


@pytest.mark.parametrize("options", [{}, {"discrete_factor": "logistic", "components": 4}])
def test_a_step_compiles_whole_and_once(monkeypatch, options):
    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("needs a newer torch")
    x, graphs = code_chain(600, [2] * 4) if options else parabola(300), []

    expected = td.fit(x, training=td.Training(max_steps=5), **options)
    objective = continuous_mixture._PenalisedLikelihood if options else train._Nodes
    whole = torch.compile(objective.step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(
        objective, "step", lambda self, share, *batch: whole(self, torch.tensor(share, dtype=torch.float64), *batch)
    )
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_close(td.fit(x, training=td.Training(max_steps=5), **options).state_dict(), expected.state_dict())
    assert len(graphs) == 1


def test_no_time_means_no_steps():
    x = parabola(500)
    assert_close(td.fit(x, training=td.Training(max_seconds=0)).state_dict(), td.fit(x, training=START).state_dict())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("codes", {"structure": chain(4), "components": 3}),
        ("codes", {"components": 40, "discrete_factor": "logistic"}),
        ("values", {"factor": "gaussian", "components": "auto", "max_parents": "auto"}),
        ("values", {"max_parents": 2}),
    ],
)
def test_work_ends_soon_after_the_deadline(monkeypatch, kind, options):
    x = with_gaps(code_chain(600, [5] * 4).double() if kind == "codes" else gaussian_chain(600, 4), 0.3)

    def work(limit):
        with Clock() as clock:
            monkeypatch.setattr(time, "monotonic", lambda: clock.calls)
            td.fit(x, **options, training=td.Training(max_seconds=limit))
        return clock.calls

    start = work(0)  # the closed-form start is always made
    assert start < work(start) < 2.5 * start  # with no limit, these take 4 to 60 times as much


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("progress", [True, False, None])
def test_progress_bar_shows_on_a_terminal_or_on_request(progress, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("tree_density.progress._DELAY", 0)  # as for a long job
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    td.fit(parabola(100), training=td.Training(max_steps=3, progress=progress))
    output = capsys.readouterr()
    is_shown = is_terminal if progress is None else progress
    assert "training" in output.err if is_shown else not output.err
    assert not output.out


@pytest.mark.parametrize("option", [{"max_steps": -1}, {"batch_size": 0}, {"learning_rate": 0}, {"max_seconds": -1}])
def test_bad_settings_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        td.Training(**option)
