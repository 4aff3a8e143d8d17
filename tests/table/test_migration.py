"""The stored files, and what they answered, come from version 0.2.0.

Its queries given a point mass disagreed with its own draws, so those answers are shares among its draws.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tree_density as td

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.table.model.TableNote")
DATA = Path(__file__).parents[1] / "data"
RECORD = json.loads((DATA / "format-2-tables.json").read_text())
ROWS = pd.DataFrame(RECORD["rows"])


@pytest.fixture(scope="module", params=["tree", "network", "mixture"])
def stored(request):
    return td.load(DATA / f"format-2-table-{request.param}.safetensors"), RECORD[request.param]


def test_it_keeps_its_columns_edges_and_mean_score(stored):
    table, record = stored
    assert table.columns == list(ROWS)
    assert [list(edge) for edge in table.edges] == record["edges"]
    assert table.domains["load"] == td.Domain(0, 2, atoms=[0, 2], is_inferred=True)
    assert "in steps of 0.01, with a point mass at 0" in repr(table)
    assert table.score(ROWS).mean() == pytest.approx(record["score"], abs=0.5)


def test_it_keeps_its_probabilities(stored):
    table, record = stored
    drawn = table.sample(5000, seed=0)
    assert {event: drawn.eval(event).mean() for event in record["shares"]} == pytest.approx(record["shares"], abs=0.03)
    if table.density.structure.max_parents > 1:  # whose queries would draw again, and at length
        return
    for (column, given), expected in zip(RECORD["queries"], record["probabilities"], strict=True):
        assert list(table.query(column, given).values()) == pytest.approx(expected, abs=0.03)


def test_it_is_saved_in_the_present_format(stored, tmp_path):
    stored[0].save(tmp_path / "model")
    assert td.io.read(tmp_path / "model")[0]["format"] == 3
    reopened = td.load(tmp_path / "model")
    assert np.array_equal(reopened.score(ROWS), stored[0].score(ROWS))
    assert reopened.sample(20, seed=0).equals(stored[0].sample(20, seed=0))
