import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import tree_density as td

NAMES = [r"$\bad{$", 'say "x" \\', "<b>&lt;"]


@pytest.fixture(scope="module")
def data():
    x = np.random.default_rng(0).normal(size=(300, 2)).cumsum(1)
    return pd.DataFrame(dict(zip(NAMES, [x[:, 0], x[:, 1], np.where(x[:, 1] > 0, r"$\worse{$", "b")], strict=True)))


@pytest.fixture(scope="module")
def model(data):
    return td.fit_table(data, max_parents=1, training=td.Training(max_steps=50))


@pytest.mark.parametrize("kind", ["structure", "information", "samples"])
def test_names_are_drawn_as_plain_text(model, data, kind):
    figure = model.plot(kind, data)
    figure.savefig(io.BytesIO())  # it would fail on these names as mathematics
    assert {text.get_text() for text in figure.findobj(Text)} >= set(NAMES)


def test_the_training_curve_is_the_history(model):
    assert model.plot("training").axes[0].lines[0].get_xdata().tolist() == [0, 25, 50]


def test_dot_and_html_escape_names(model):
    assert r'[label="say \"x\" \\"]' in model.to_dot()
    assert '[label="<b>&amp;lt;"]' in model.to_dot()
    assert model.to_dot().count("->") == 2
    assert "&lt;b&gt;&amp;lt;" in model._repr_html_()
