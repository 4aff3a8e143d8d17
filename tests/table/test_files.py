import csv
import io

import numpy as np
import pandas as pd
import pytest

import tree_density as td
from tests.helpers import START
from tree_density.table.reading import read_file

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.table.model.TableNote")


@pytest.fixture
def clean(people):
    data = people[["member", "height", "spend", "joined"]].head(120).assign(kind=["né", "b c"] * 60)
    return data.assign(height=data.height.mask(data.index % 11 == 3), spend=(data.spend * 40).round(2))


def fitted(path, **reading):
    options = {"structure": [("height", "spend")], "factor": "gaussian", "training": START}
    model = td.fit_table(path, reading=td.Reading(**reading), **options)
    return model.sample(20, seed=0).astype({"joined": "datetime64[s]"})


FORMS = {
    "semicolons and decimal commas": lambda data: data.to_csv(index=False, sep=";", decimal=","),
    "tabs": lambda data: data.to_csv(index=False, sep="\t"),
    "quoted decimal commas": lambda data: data.to_csv(index=False, decimal=","),
    "a mark and CRLF": lambda data: "\ufeff" + data.to_csv(index=False, lineterminator="\r\n"),
    "blank rows": lambda data: data.to_csv(index=False).replace("\nTrue", "\n\n,,,,\nTrue"),
    "question marks": lambda data: data.to_csv(index=False, na_rep="?"),
    "spaces": lambda data: data.to_csv(index=False).replace(",", " , "),
    "an index": lambda data: data.to_csv(),
    "thousands": lambda data: data.assign(spend=data.spend.map("${:,.2f}".format)).to_csv(index=False),
    "full-width digits": lambda data: data.to_csv(index=False).replace(".5", "\uff0e\uff15"),
    "day first": lambda data: data.to_csv(index=False, date_format="%d/%m/%Y"),
    "month names": lambda data: data.to_csv(index=False, date_format="%d %b %Y"),
    "a trailing separator": lambda data: data.to_csv(index=False, lineterminator=",\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_model_of_the_frame(clean, form, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(FORMS[form](clean).encode())
    pd.testing.assert_frame_equal(fitted(path), fitted(clean))


@pytest.mark.parametrize(
    ("write", "message", "reading"),
    [
        (lambda data: f"Members of 2024\n{data.to_csv(index=False)}".encode(), "skip_rows", {"skip_rows": 1}),
        (lambda data: f"Members\n{data.to_csv(index=False)}".encode(), "skip_rows", {"skip_rows": 1}),
        (lambda data: f"Members,,,,\n{data.to_csv(index=False)}".encode(), "skip_rows", {"skip_rows": 1}),
        (lambda data: data.to_csv(index=False).encode("cp1252"), "encoding", {"encoding": "cp1252"}),
        (
            lambda data: data.to_csv(index=False, na_rep="unknown").encode(),
            "'unknown' in row 4",
            {"missing": "unknown"},
        ),
    ],
)
def test_a_doubtful_file_names_the_cause_and_a_flag_mends_it(clean, write, message, reading, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(write(clean))
    with pytest.raises(ValueError, match=message):
        fitted(path)
    pd.testing.assert_frame_equal(fitted(path, **reading), fitted(clean))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty|separator"),
        ("a,b\n", "no rows"),
        ("1.5,2.5\n3.5,4.5\n", "no header"),
        ("a,b\n1,2\n3\n", "row 3 .* fewer cells"),
        ("a,b\n1,2\n3,4,5\n", "row 3 .* more cells"),
        ("a;b\n1,234;x\n2,345;y\n", "decimals or thousands"),
        ("a,b\n01/02/2024,x\n03/04/2024,y\n", "date_format"),
    ],
)
def test_ambiguous_and_broken_files_are_refused(text, message, tmp_path):
    (path := tmp_path / "data.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        td.fit_table(path)


def test_negatives_as_accounts_write_them(tmp_path):
    (path := tmp_path / "data.csv").write_text("a,b\n(1.5),x\n2.5-,x\n7,y\n")
    assert td.fit_table(path, training=START).impute(path).a.tolist() == [-1.5, -2.5, 7]


def test_levels_that_look_like_slips_are_pointed_out():
    with pytest.warns(td.TableNote, match='"male", "MALE"'):
        td.fit_table(pd.DataFrame({"sex": ["male", "MALE", "female"] * 9}))


def test_parquet_keeps_its_types(people, tmp_path):
    people.head(100).to_parquet(tmp_path / "data.parquet")
    assert td.fit_table(tmp_path / "data.parquet", structure=[], training=START).sample(3).dtypes.equals(people.dtypes)


def test_na_is_a_missing_cell_in_a_file_but_none_is_a_level(tmp_path):
    (path := tmp_path / "data.csv").write_text("a,zip\n" + "None,007\nNA,010\nSome,007\n" * 5)
    model = td.fit_table(path)
    assert (list(model.query("a")), list(model.query("zip"))) == (["None", "Some"], ["007", "010"])
    assert "NA" in td.fit_table(path, reading=td.Reading(missing=[])).query("a")


@pytest.mark.parametrize("first", ["2023-05-03 10:04", "2023-01-03 15:04"])
@pytest.mark.parametrize("form", ["%b %d, %Y", "%d %B %Y", "%d%b%Y", "%m/%d/%y %H:%M", "%m/%d/%Y %I:%M:%S %p"])
def test_dates_as_spreadsheets_write_them(first, form, tmp_path):
    times = pd.date_range(first, periods=30, freq="173h")
    pd.DataFrame({"when": times.strftime(form), "a": "x"}).to_csv(path := tmp_path / "data.csv", index=False)
    read = td.fit_table(path, training=START).impute(path).when
    assert read.tolist() == list(times if ":" in form else times.normalize())


@pytest.mark.parametrize("separator", [",", ", ", "§"])
def test_blocks_split_cells_as_the_standard_reader_does(separator, tmp_path, monkeypatch):
    monkeypatch.setattr("tree_density.table.reading._BLOCK_CELLS", 1)
    monkeypatch.setattr("tree_density.table.reading._BLOCK_ROWS", 3)
    random = np.random.default_rng(0)
    cells = ["x", "", '5" pipe', '"a,§ b"', '"one\ntwo\r\n\nthree"', '"say ""hi"""', '""']
    lines = [["a", "b", ""], *([*random.choice(cells, 2), *[""] * random.integers(2)] for _ in range(200))]
    text = "".join(separator.join(line) + random.choice(["\n", "\r\n", "\n\n"]) for line in lines)
    (path := tmp_path / "data.csv").write_bytes(text.encode())
    expected = csv.reader(io.StringIO(text, newline=""), delimiter=separator[0], skipinitialspace=True)
    (table,) = read_file(path, td.Reading(separator=separator[0]), every_row=True)
    assert [list(row.values()) for row in table.to_pylist()] == [row[:2] for row in expected if row][1:]


def test_long_lines_do_not_hide_the_separator(tmp_path):
    (path := tmp_path / "data.csv").write_text(f"a,b\n{'x' * 100_000},{'y' * 100_000}\n")
    assert next(read_file(path, td.Reading())).shape == (1, 2)
