"""`impute` changes the missing cells alone, and each row of a file gets one answer."""

import csv
import datetime
import decimal
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import tree_density as td
from tests.helpers import START
from tree_density.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.table.model.TableNote")
FAST = {"max_parents": 1, "structure": [], "factor": "gaussian", "training": START}
ROWS = 60
WORDS = ["Zürich", "Zu\u0308rich ", " 서울", 'a "b", c', "two\nlines", "back\rhere", "=1+1", "'=2", "None"]


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


def generated(seed):
    """A column of each Arrow type, with missing cells, and the names of those that no model takes."""
    random = np.random.default_rng(seed)
    small, words = random.integers(0, 100, ROWS), pa.array(random.choice(WORDS, ROWS))
    ticks = random.integers(0, 86_400, ROWS)
    columns = [pa.array(small).cast(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    columns += [pa.array(random.normal(size=ROWS).astype(f"float{bits}")) for bits in (16, 32, 64)]
    columns += [words.cast(kind) for kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())]
    columns += [words.dictionary_encode(), pa.array(small > 50), pa.array([b"ab", b"cd"] * (ROWS // 2), pa.binary(2))]
    columns += [pa.array([decimal.Decimal(int(n)) / 100 for n in ticks], pa.decimal128(12, 2))]
    columns += [
        pa.array(small.astype("int32")).view(pa.date32()),
        pa.array(ticks.astype("int32")).view(pa.time32("ms")),
    ]
    columns += [pa.array(ticks).view(kind) for kind in (pa.time64("us"), pa.duration("ms"), pa.timestamp("ms"))]
    columns += [pa.array(17 * 10**17 + ticks * 1_000_000_007).view(pa.timestamp("ns", "Europe/Oslo"))]
    modelled = {str(column.type): column for column in columns} | {"keys": pa.array(2**60 + small % 3)}
    others = {
        "wide": pa.array(2**60 + ticks),
        "list": pa.array([[2**60 + int(n), None] for n in small]),
        "struct": pa.array([{"a": 2**60 + int(n)} for n in small]),
        "map": pa.array([[("k", int(n))] for n in small], pa.map_(pa.string(), pa.int8())),
        "nanoseconds": pa.array(ticks).view(pa.time64("ns")),
        "null": pa.nulls(ROWS),
        "remark": words,
    }
    gaps = {name: pa.array(range(ROWS), mask=random.random(ROWS) < 0.2) for name in modelled | others}
    return pa.table({name: column.take(gaps[name]) for name, column in (modelled | others).items()}), list(others)


def assert_only_filled(before, after, others):
    assert after.schema == before.schema
    for name in before.column_names:
        old, new = (table[name].combine_chunks() for table in (before, after))
        if name in others:
            assert new.equals(old), name
        else:
            assert not new.null_count, name
            assert new.filter(old.is_valid()).to_pylist() == old.drop_null().to_pylist(), name


@pytest.fixture(scope="module", params=[0, 1])
def case(request, tmp_path_factory):
    data, others = generated(request.param)
    model = td.fit_table(data, ignore=others, **FAST)
    model.save(path := tmp_path_factory.mktemp("generated") / "model")
    return data, others, model, path


@pytest.mark.parametrize("backend", ["arrow", "chunks", "polars", "pandas", "pandas with Arrow types"])
def test_impute_changes_only_the_missing_cells_of_a_frame(case, backend):
    data, others, model, _ = case
    convert, back = {
        "arrow": (pa.table, pa.table),
        "chunks": (lambda table: pa.concat_tables([table[:7], table[7:]]), pa.table),
        "polars": (pl.from_arrow, pl.DataFrame.to_arrow),
        "pandas": (lambda table: table.drop(others[1:-1]).to_pandas(integer_object_nulls=True), pa.table),
        "pandas with Arrow types": (lambda table: table.to_pandas(types_mapper=pd.ArrowDtype), pa.table),
    }[backend]
    frame = convert(data)
    for filled in model.impute(frame), *model.impute(frame, draws=1):
        assert_only_filled(back(frame), back(filled), others)


def test_impute_changes_only_the_missing_cells_of_a_parquet_file(case, tmp_path, monkeypatch):
    data, others, model, saved = case
    monkeypatch.setattr("tree_density.table.frames.PART_ROWS", 40)
    pq.write_table(data, source := tmp_path / "in.parquet")
    assert run("impute", saved, source, "-o", tmp_path / "out.parquet").exit_code == 0
    assert_only_filled(pq.read_table(source), pq.read_table(tmp_path / "out.parquet"), others)
    filled = pa.table(model.impute(source))
    assert_only_filled(pq.read_table(source), filled.cast(pq.read_schema(source)), others)
    assert run("impute", saved, source, "-o", tmp_path / "out.csv").exit_code == 0
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    for name in "wide", "list", "struct":
        assert written[name].tolist() == ["" if cell is None else str(cell) for cell in data[name].to_pylist()]


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return np.array(list(csv.reader(file)), dtype=object)


@pytest.mark.parametrize("seed", [0, 1])
def test_impute_changes_only_the_missing_cells_of_a_csv_file(seed, tmp_path):
    random = np.random.default_rng(seed)
    columns = {
        "": [*map(str, range(ROWS))],
        "word ": random.choice(WORDS, ROWS),
        "price": [f"{value:.3f}" for value in random.normal(size=ROWS)],
        "change": [f"{value:.1f}%" for value in random.normal(size=ROWS)],
        "key": [str(2**53 + 1 + 2 * int(n)) for n in random.integers(3, size=ROWS)],
        "when": [f"2024-03-{1 + n % 28:02}T10:00:00+0{n % 3}:00" for n in range(ROWS)],
    }
    before = np.array([list(columns), *zip(*columns.values(), strict=True)], dtype=object)
    before[1:, 1:][random.random((ROWS, len(columns) - 1)) < 0.2] = ""
    source, saved, result = tmp_path / "in.csv", tmp_path / "model", tmp_path / "out.csv"
    with source.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(before)
    (model := td.fit_table(source, **FAST)).save(saved)
    is_present = before != ""
    is_present[0] = True
    assert run("impute", saved, source, "-o", result, "--no-escape").exit_code == 0
    assert ((cells(result) == before) == is_present).all()
    typed = model.impute(source)
    for place, name in (4, "key"), (5, "when"):
        assert ((typed[name].astype(str) == before[1:, place]) == is_present[1:, place]).all()
    # The escape is applied once, however often the file passes through, and changes no score.
    scores = model.score(result)
    for _ in range(2):
        assert run("impute", saved, result, "-o", result).exit_code == 0
        assert {*cells(result)[:, 1]} >= {"'=1+1", "'=2"}
        assert model.score(result) == pytest.approx(scores)


def test_python_objects_stay_as_they_are():
    zones = [datetime.timezone(datetime.timedelta(hours=n % 3)) for n in range(30)]
    times = [datetime.datetime(2024, 1, 1 + n, tzinfo=zone) for n, zone in enumerate(zones)]
    data = pd.DataFrame(
        {"when": [None, *times], "amount": [None, *[n if n % 2 else n / 3 for n in range(30)]]}, dtype=object
    )
    assert td.fit_table(data, **FAST).impute(data)[1:].map(repr).equals(data[1:].map(repr))


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["x", None, "y", "x"] * 5, pa.string_view()),
        pa.array([b"x", None, b"y", b"x"] * 5, pa.binary_view()),
        pa.array(pd.PeriodIndex(["2024-01", None, "2024-02", "2024-01"] * 5, freq="M").array),
    ],
)
def test_views_and_extension_types_keep_their_type(column):
    filled = td.fit_table(data := pa.table({"a": column})).impute(data)
    assert filled.schema == data.schema
    assert filled["a"].to_pylist() == [column[place].as_py() for place in (0, 0, 2, 0)] * 5


def test_a_null_in_a_dictionary_is_a_missing_cell():
    data = pa.table({"a": pa.array(["x", None, "y", "x"] * 5).dictionary_encode(null_encoding="encode")})
    assert td.fit_table(data).impute(data)["a"].to_pylist() == ["x", "x", "y", "x"] * 5


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"])
    td.fit_table(data, **FAST).save(path := tmp_path_factory.mktemp("pair") / "model")
    return path


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 11, 2, name="id"), pd.Index(["p", "q", "r"], name="id")])
def test_an_index_in_a_parquet_file_comes_back(pair, index, tmp_path):
    pd.DataFrame({"a": [1, None, 2], "b": 0.5}, index).to_parquet(source := tmp_path / "in.parquet")
    run("impute", pair, source, "-o", tmp_path / "out.csv"), run("impute", pair, source, "-o", source)
    assert pd.read_csv(tmp_path / "out.csv").id.tolist() == pd.read_parquet(source).index.tolist() == list(index)


@pytest.mark.parametrize("separator", [None, ","])
def test_each_row_gets_one_score_or_a_message(pair, separator, tmp_path):
    def score(text):
        (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(text.encode()))
        return td.load(pair).score(path, reading=td.Reading(separator=separator))

    assert (score("a,b\n1.5,2.5\n,\n\n  \n0.5,\n") == 0).tolist() == [False, True, False]
    assert len(score("a,b\n1.5,\n")) == len(score("sep=,\na,b\n1.5,2\n")) == 1
    for text, message in [
        ("a,b\n1,2\n3\n", "row 3 .* fewer cells"),
        ("a,b,\n" + "1,2,\n" * 1500 + "1,2,late\n", "row 1502 .* more cells"),
        ("name,a,b\nx,1,2\ny,3,4\nTotal,4,6\n,,\n", "totals"),
        ('a,b\n1,"2\n3,4\n', "could not be read"),
    ]:
        with pytest.raises(ValueError, match=message):
            score(text)


def test_an_empty_line_of_a_single_column_is_a_missing_cell(tmp_path):
    (path := tmp_path / "data.csv").write_text("colour\n" + "red\n\nblue\nred\n" * 5)
    assert td.fit_table(path).impute(path).colour.tolist() == ["red", "red", "blue", "red"] * 5


def test_na_among_codes_is_never_overwritten_in_silence(tmp_path):
    (path := tmp_path / "data.csv").write_text("region\n" + "EU\nNA\nAPAC\nEU\n" * 5)
    for call in td.fit_table, td.fit_table(pd.DataFrame({"region": ["EU", "APAC"] * 5})).impute:
        with pytest.raises(ValueError, match="\"region\" holds 'NA' in row 2"):
            call(path)
    for missing, second in ("", "NA"), ("NA", "EU"):
        assert td.fit_table(path, reading=td.Reading(missing=missing)).impute(path).region[1] == second


def test_labels_that_are_equal_as_numbers_stay_apart(tmp_path):
    (path := tmp_path / "data.csv").write_text("version,code,city\n" + "1.1,007,Zürich\n1.10,7,서울\n" * 5, "utf-8")
    model = td.fit_table(path)
    assert [list(model.query(name)) for name in model.columns] == [["1.1", "1.10"], ["007", "7"], ["Zürich", "서울"]]


@pytest.mark.parametrize(
    "arguments",
    [
        "fit data.csv --validation other.csv -o other.csv",
        "fit data.csv --config c.toml -o other.csv",
        "fit data.csv --config c.toml -o c.toml",
        "impute MODEL data.csv --skip-rows 1 -o data.csv",
    ],
)
def test_no_output_replaces_an_input_that_it_does_not_contain(pair, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "data.csv", "other.csv":
        (tmp_path / name).write_text("title\na,b\n1,2\n")
    (tmp_path / "c.toml").write_text('validation = "other.csv"')
    assert "would replace an input" in run(*[pair if word == "MODEL" else word for word in arguments.split()]).stderr


@pytest.mark.parametrize("value", [None, np.nan, pd.NA, pd.NaT])
@pytest.mark.parametrize("name", ["double", "string", "date32[day]"])
def test_a_missing_given_is_refused(case, name, value):
    with pytest.raises(ValueError, match="a missing cell"):
        case[2].sample(1, given={name: value})
