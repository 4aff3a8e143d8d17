import io
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import tree_density as td
from tree_density.cli import main

CONFIGS = Path(__file__).parents[2] / "configs"
pytestmark = pytest.mark.filterwarnings("default::tree_density.table.model.TableNote")


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


def output(*arguments, **options):
    result = run(*arguments)
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False, **options)


@pytest.fixture(scope="module")
def fitted(people, tmp_path_factory):
    source = tmp_path_factory.mktemp("fitted") / "data.csv"
    data = people[["height", "weight", "member"]].head(300).assign(id=range(300))
    data["=kind"] = data.member.map({True: "=1+1", False: "plain"})
    data.assign(height=data.height.mask(data.index % 10 == 0)).to_csv(source, index=False, float_format="%.3f")
    result = run("fit", source, "-o", source.with_name("model"), "--config", CONFIGS / "fast.toml", "--max-steps", 20)
    assert (result.exit_code, result.stdout) == (0, "")
    assert 'note: set aside: "id"' in result.stderr
    return source.parent


@pytest.fixture
def folder(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path, dirs_exist_ok=True))
    return tmp_path


def test_each_command_answers_as_the_library_does(folder):
    model = td.load("model")
    assert output("score", "model", "data.csv").log_density.tolist() == pytest.approx(model.score("data.csv"))
    drawn = output("sample", "model", "-n", 7, "--seed", 1, "--given", "height=170", "--given", "member=true")
    assert drawn.weight.tolist() == model.sample(7, {"height": 170, "member": True}, seed=1).weight.tolist()
    answer = output("query", "model", "height", "--given", "=kind==1+1").set_index("statistic").value
    assert answer["mean"] == pytest.approx(model.query("height", {"=kind": "=1+1"})["mean"])
    assert output("query", "model", "member").probability.sum() == pytest.approx(1)
    assert run("show", "model").stdout == f"{model}\n"
    assert run("show", "model", "--dot").stdout == model.to_dot()
    run("show", "model", "--plot", "samples", "--data", "data.csv", "-o", "picture.png")
    assert Path("picture.png").read_bytes().startswith(b"\x89PNG")


def test_impute_leaves_the_text_of_other_cells_alone(folder):
    before, after = pd.read_csv("data.csv", dtype=str), output("impute", "model", "data.csv", "--no-escape", dtype=str)
    assert after.mask(before.isna()).equals(before)
    assert after.height.astype(float).between(140, 200).all()
    assert output("impute", "model", "data.csv", "--draws", 3).draw.value_counts().tolist() == [300] * 3
    run("impute", "model", "data.csv", "-o", "filled.parquet")
    assert pd.read_parquet("filled.parquet").height.tolist() == after.height.astype(float).tolist()


def test_formulas_are_written_as_text_and_read_back(folder):
    run("sample", "model", "-n", 50, "-o", "new.csv")
    assert set(pd.read_csv("new.csv")["'=kind"]) == {"'=1+1", "plain"}
    assert output("score", "model", "new.csv").log_density.median() > -8


@pytest.mark.parametrize("name", ["best", "exact"])
def test_the_shipped_configurations_fit(folder, name):
    pd.read_csv("data.csv").dropna().head(100).to_csv("data.csv", index=False)
    assert run("fit", "data.csv", "-o", name, "--config", CONFIGS / f"{name}.toml", "--max-steps", 20).exit_code == 0
    assert len(output("sample", name)) == 10


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (
            "fit data.csv -o old --config c.toml",
            "max_parent = 2",
            'unknown key "max_parent"; did you mean "max_parents"',
        ),
        ("fit data.csv -o old --config c.toml", "[training]\nmax_steps = 1.5", "max-steps"),
        ("fit data.csv -o old --config c.toml", "factor = ", "not valid TOML"),
        ("fit data.csv -o old --ignore nothing", "", 'ignore names "nothing"'),
        ("fit absent.csv -o old", "", "does not exist"),
        ("fit data.csv -o data.csv", "", "would replace an input"),
        ("fit data.csv -o nowhere/model", "", "no folder"),
        ("sample model -o old --given member=maybe", "", "its levels are False, True"),
        ("sample model -o old --given height", "", "NAME=VALUE"),
        ("sample data.csv -o old", "", "not a model file"),
        ("score model c.toml -o old", "a,b\n1,2", "lacks the column"),
        ("query model nothing -o old", "", 'no column "nothing"'),
    ],
)
def test_errors_are_one_line_and_leave_files_alone(folder, arguments, config, message):
    Path("c.toml").write_text(config), Path("old").write_text("earlier")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run(*arguments.split())
    assert result.exit_code
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tree_density", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=CONFIGS.parent)
    assert "--max-parents" in result.stdout
    assert "torch" not in result.stderr


def test_a_model_of_a_polars_enum_samples_from_the_command(tmp_path):
    import polars as pl

    sizes = pl.Series(["small", "large"] * 20, dtype=pl.Enum(["small", "large"]))
    td.fit_table(pl.DataFrame({"size": sizes})).save(tmp_path / "model")
    result = CliRunner().invoke(main, ["sample", str(tmp_path / "model"), "-n", "50", "--seed", "0"])
    assert set(result.stdout.split()) == {"size", "small", "large"}
