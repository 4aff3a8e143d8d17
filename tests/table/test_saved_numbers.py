"""What a reader of the saved file can work out of single rows."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import tree_density as td
from tests.helpers import START


def guesses(path):
    """Every centre and knot in the file, in the units of each column in turn."""
    with safe_open(path, "np") as file:
        columns = json.loads(file.metadata()["tree_density"])["table"]["columns"]
        tensors = {name: file.get_tensor(name).astype(float) for name in file.keys()}  # noqa: SIM118 (not a dict)
    standard = [0, 1 / 1.4826, -1 / 1.4826]  # a median, and the rows one median deviation from it
    for name in (name for name in tensors if name.endswith("johnson")):
        centre, width, shift, gain = np.split(tensors[name], 4, -1)
        knots = tensors[name.replace("johnson", "spline")]
        standard += [*centre.flat, *(centre + width * np.sinh((knots[..., 0, :] - shift) / gain)).flat]
    for column, loc, scale in zip(columns, tensors["loc"], tensors["scale"], strict=True):
        core = np.append(loc + scale * np.unique(standard), 0)
        yield column["name"], core * column["units"]["unit"] + column["units"]["centre"]


@pytest.mark.parametrize("rows", [41, 301])
def test_no_centre_or_knot_is_the_value_of_a_row(rows, tmp_path):
    random = np.random.default_rng(0)
    peaks = random.normal(size=rows) + 12 * random.integers(3, size=rows)
    data = pd.DataFrame(
        {
            "peaks": peaks,
            "curved": np.cos(peaks / 4) + 0.2 * random.normal(size=rows),
            "offset": 1e9 + random.normal(size=rows),
            "spend": (5 + random.lognormal(size=rows)) * (random.random(rows) < 0.7),
        }
    )
    td.fit_table(data, structure=[("peaks", "curved")], training=START).save(tmp_path / "model")
    for name, guessed in guesses(tmp_path / "model"):
        secrets = np.unique(data[name])[1:-1]
        assert np.abs(secrets[:, None] - guessed).min() > 1e-6 * data[name].std(), name
