import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner

import tree_density as td
from tree_density.cli import main
from tree_density.table.model import TableNote

QUICK = {"max_parents": 1, "training": td.Training(max_steps=0)}


@pytest.fixture(scope="module")
def survey():
    """Adults alone say whether they vote, and those of 18 to 64 their hours. The north skips a pair of questions."""
    random, rows = np.random.default_rng(0), 3000
    age, region = random.integers(0, 90, rows), random.choice(["north", "south", "west"], rows)
    skips = random.random(rows) < np.where(region == "north", 0.6, 0.1)
    return pd.DataFrame(
        {
            "votes": pd.Series(random.random(rows) < 0.7, dtype="boolean").mask(age < 18),
            "hours": pd.Series(random.poisson(30, rows), dtype="Int64").mask((age < 18) | (age > 64)),
            "income": pd.Series(random.normal(size=rows)).mask(skips),
            "bank": pd.Series(random.choice(["a", "b"], rows), dtype="category").mask(skips),
            "age": age,
            "region": region,
        }
    )


@pytest.fixture(scope="module")
def model(survey):
    return td.fit_table(survey, **QUICK)


def assert_like_the_survey(rows):
    assert rows.votes.isna().equals(rows.age < 18)
    assert rows.hours.isna().equals((rows.age < 18) | (rows.age > 64))
    assert rows.income.isna().equals(rows.bank.isna())
    assert rows.income.isna().groupby(rows.region == "north").mean().tolist() == pytest.approx([0.1, 0.6], abs=0.05)
    assert rows[["age", "region"]].notna().all(axis=None)


def test_cells_are_missing_as_the_datas_are(survey, model):
    rows = model.sample(4000, seed=0, with_missing=True)
    assert_like_the_survey(rows)
    assert rows.dtypes.equals(survey.dtypes)
    assert model.sample(100, seed=0).notna().all(axis=None)
    assert model.sample(0, {"votes": None}, with_missing=True).shape == (0, 6)


def test_a_seed_gives_the_same_rows_after_loading(model, tmp_path):
    model.save(tmp_path / "model")
    first, again = (one.sample(200, seed=1, with_missing=True) for one in (model, td.load(tmp_path / "model")))
    assert first.equals(again)
    assert not first.isna().equals(model.sample(200, seed=2, with_missing=True).isna())


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_other_libraries_keep_their_types(survey, convert):
    data = convert(survey)
    rows = td.fit_table(data, **QUICK).sample(4000, seed=0, with_missing=True)
    assert rows.schema == data.schema
    assert_like_the_survey(rows.to_pandas())


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_gives_nullable_types(survey, tmp_path, stream):
    survey.to_csv(tmp_path / "data.csv", index=False)
    rows = td.fit_table(tmp_path / "data.csv", stream=stream, **QUICK).sample(4000, seed=0, with_missing=True)
    assert_like_the_survey(rows)
    assert rows.dtypes[["votes", "hours", "age"]].tolist() == ["boolean", "Int64", "int64"]


def test_the_command(model, tmp_path):
    model.save(tmp_path / "model")

    def sample(*options):
        result = CliRunner().invoke(main, ["sample", str(tmp_path / "model"), "--with-missing", "--seed=0", *options])
        return pd.read_csv(io.StringIO(result.stdout))

    assert_like_the_survey(sample("-n", "4000"))
    assert sample("--given", "votes=").age.max() < 18


def test_whether_a_given_cell_is_missing_is_evidence(survey, model):
    workers = model.sample(500, {"hours": 30}, seed=0, with_missing=True)
    assert (workers.hours == 30).all() and workers.age.between(18, 64).all() and workers.votes.notna().all()
    rows = model.sample(4000, {"bank": None}, seed=0, with_missing=True)
    assert rows[["bank", "income"]].isna().all(axis=None)
    assert (rows.region == "north").mean() == pytest.approx(0.6 / (0.6 + 0.1 + 0.1), abs=0.04)


def test_what_the_data_rules_out(model):
    with pytest.warns(TableNote, match="all the given cells are present"):
        assert (model.sample(20, {"age": 5, "hours": 30}, with_missing=True).hours == 30).all()
    for given in {"age": None}, {"age": 40, "votes": np.nan}:
        with pytest.raises(ValueError, match="no rows that lack"):
            model.sample(20, given, with_missing=True)
    with pytest.raises(ValueError, match="a missing cell"):
        model.sample(20, {"votes": None})


def test_a_rule_may_rest_on_a_column_that_is_emptier():
    random = np.random.default_rng(0)
    kind = pd.Series(random.choice([*"abcdefgh"], 2000)).mask(random.random(2000) < 0.4)
    data = pd.DataFrame({"size": pd.Series(random.normal(size=2000)).mask(kind.isin(["b", "g"])), "kind": kind})
    rows = td.fit_table(data, **QUICK).sample(2000, seed=0, with_missing=True)
    assert rows["size"].isna().equals(rows.kind.isin(["b", "g"]))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_cut_is_the_rules_own_limit_and_chance_makes_none(offset):
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(1000, 3)), columns=[*"xyz"]) + offset
    data = data.assign(y=data.y.mask(data.x < offset + 0.5), z=data.z.mask(random.random(1000) < 0.2))
    table = td.fit_table(data, **QUICK)
    trees = table.missingness.trees
    assert json.dumps(trees).count("column") == 1
    assert table.codec.columns[0].units.from_core(np.array(trees[1]["cut"])) == pytest.approx(offset + 0.5, abs=1e-6)
    assert trees[2] == pytest.approx(data.z.isna().mean())


def test_weights_count(survey):
    weights = np.where(survey.income.isna(), 3.0, 1.0)
    rows = td.fit_table(survey, weights=weights, **QUICK).sample(4000, seed=0, with_missing=True)
    shares = rows.income.isna().groupby(rows.region == "north").mean()
    assert shares.tolist() == pytest.approx([0.3 / 1.2, 1.8 / 2.2], abs=0.05)
    counts = pd.DataFrame({"sex": [*"mff"], "pregnant": [None, "yes", "no"], "n": [500, 30, 470]})
    rows = td.fit_table(counts, weights="n").sample(500, seed=0, with_missing=True)
    assert rows.pregnant.isna().equals(rows.sex == "m")


def test_complete_data_gives_complete_rows(table):
    assert table.sample(50, seed=0, with_missing=True).equals(table.sample(50, seed=0))


def test_an_older_file_says_that_it_has_no_pattern():
    table = td.load(Path(__file__).parents[1] / "data" / "format-2-table-tree.safetensors")
    with pytest.raises(ValueError, match="earlier version"):
        table.sample(1, with_missing=True)


def test_a_rule_holds_though_another_columns_missing_cells_say_more():
    random = np.random.default_rng(0)
    age, is_absent = random.integers(0, 80, 3000), random.random(3000) < 0.4
    first, second = (pd.Series(random.normal(size=3000)) for _ in range(2))
    data = pd.DataFrame({"age": age, "first": first.mask(is_absent), "second": second.mask(is_absent | (age < 4))})
    table = td.fit_table(data, **QUICK)
    rows = table.sample(3000, seed=0, with_missing=True)
    assert rows.second.isna().equals(rows["first"].isna() | (rows.age < 4))
