import base64
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner
from safetensors import safe_open

import tree_density as td
from tree_density.cli import main
from tree_density.table.identifiers import is_free_text, names_an_identifier

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.TableNote")
JOBS = pd.DataFrame({"job": ["cook"] * 60 + ["nurse"] * 30 + ["secret spy"] * 4 + [f"secret {i}" for i in range(12)]})


def everything_shown(table, path):
    """Samples, summaries and the saved file, with its levels decoded."""
    table.save(path)
    with safe_open(path, "np") as file:
        header = file.metadata()["tree_density"]
    levels = [base64.b64decode(column["template"]) for column in json.loads(header)["table"]["columns"]]
    drawn = pa.table(table.sample(500, seed=0)).to_pydict()
    return f"{header} {levels} {table} {table._repr_html_()} {drawn}"


@pytest.mark.parametrize("is_file", [False, True])
def test_identifiers_and_remarks_are_in_no_sample_summary_or_file(is_file, tmp_path):
    random = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "plan": random.choice(["basic", "full"], 600),
            "memberId": 987654000 + 7 * random.integers(40, size=600),
            "zip": ["secret", *map(str, 987654000 + random.integers(40, size=599))],
            "contact": [f"secret{i}@example.com" for i in [*range(60), *random.integers(60, 130, 540)]],
            "remark": [f"secret {i}" for i in range(4)] + [None] * 596,
        }
    )
    data.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.warns(td.TableNote, match='"memberId".*"zip".*"contact".*"remark"'):
        table = td.fit_table(tmp_path / "rows.csv" if is_file else data)
    shown = everything_shown(table, tmp_path / "model")
    assert "basic" in shown and "secret" not in shown and "987654" not in shown


def test_the_last_word_of_a_name_marks_an_identifier():
    marked = [
        "ID",
        "id_user",
        "userid",
        "PatientID",
        "E-mail",
        "Phone Number",
        "homeAddress2",
        "postal_code",
        "acct_no",
    ]
    others = ["paid", "humid", "phone_calls", "years_at_address", "price_index", "country_name", "tip", "number", 3]
    assert [name for name in marked + others if names_an_identifier(name)] == marked


def test_groupings_and_measures_are_modelled_whatever_their_names():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"store_id": random.choice(list("abcdefghijkl"), 200), "pipe_id": random.random(200)})
    assert not td.fit_table(data, training=td.Training(max_steps=0)).set_aside
    assert not is_free_text(np.array([9] * 40 + [1] * 12), 372)


@pytest.mark.parametrize(
    "form",
    [
        lambda data: data,
        lambda data: data.astype("category"),
        lambda data: pa.table(data),
        lambda data: pl.from_pandas(data).cast(pl.Enum(sorted(set(data.job)))),
    ],
)
def test_rare_levels_are_pooled(form, tmp_path):
    table = td.fit_table(form(JOBS), min_count=5, smoothing=0)
    assert table.query("job") == pytest.approx({"cook": 60 / 106, "nurse": 30 / 106, "(other)": 16 / 106}, abs=1e-5)
    assert "(other)" in list(map(str, table.sample(100, seed=0)["job"]))
    assert list(map(str, table.impute(form(JOBS))["job"])) == list(JOBS.job)
    assert "secret" not in everything_shown(table, tmp_path / "model")
    scores = td.load(tmp_path / "model").score(pd.DataFrame({"job": ["secret spy", "pilot"]}))
    assert np.exp(scores) == pytest.approx(16 / 106, abs=1e-5)


def test_pooling_does_not_bring_back_names_that_recur():
    data = pd.DataFrame({"who": [f"w{i}" for i in [*range(60), *range(30)]], "group": list("abc") * 30})
    assert list(td.fit_table(data, min_count=2).set_aside) == ["who"]


def test_a_streamed_file_pools_the_levels_that_its_sample_lacks(tmp_path, monkeypatch):
    JOBS.to_csv(path := tmp_path / "rows.csv", index=False)
    monkeypatch.setattr("tree_density.table.fit.sampled", lambda _: td.table.frames.Frame(JOBS[:90], True))
    table = td.fit_table(path, min_count=5, stream=True, reading=td.Reading(separator=","))
    assert set(table.query("job")) == {"cook", "nurse", "(other)"}


def test_the_command_takes_min_count_from_its_configuration(tmp_path):
    JOBS.assign(shift="day").to_csv(rows := tmp_path / "rows.csv", index=False)
    (config := tmp_path / "fit.toml").write_text("min_count = 31")
    CliRunner().invoke(main, ["fit", str(rows), "-o", str(tmp_path / "model"), "--config", str(config)])
    assert set(td.load(tmp_path / "model").query("job")) == {"cook", "(other)"}


@pytest.mark.parametrize("count", [0, 2.5, "3"])
def test_min_count_must_be_a_positive_whole_number(count):
    with pytest.raises((TypeError, ValueError), match="min_count"):
        td.fit_table(JOBS, min_count=count)
