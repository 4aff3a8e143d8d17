import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tree_density as td

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name)
@pytest.mark.filterwarnings("ignore::tree_density.table.model.TableNote")
def test_docs_run_and_their_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []


def test_the_commands_of_the_demo_work(tmp_path):
    recipe = (ROOT / "Makefile").read_text().split("demo: .venv/ready\n")[1].split("\n\n")[0]
    script = recipe.replace("$(BIN)", str(Path(sys.executable).parent)).replace("$(OUT)", str(tmp_path))
    output = subprocess.check_output(["sh", "-ec", script], text=True)
    assert len(re.findall("^Gentoo,Biscoe", output, re.MULTILINE)) >= 4
    assert float(re.search(r"Chinstrap,([\d.]+)", output)[1]) > 0.9
    assert (tmp_path / "tree.png").stat().st_size > 10_000


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in td._names if f"`{name}`" not in page or getattr(td, name) is None] == []


def test_wheel_works_outside_the_checkout_and_import_changes_nothing(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = """
import sys, pyro, torch
def settings():
    return torch.get_rng_state().tolist(), torch.distributions.Distribution._validate_args
before = settings()
import tree_density as td
td.fit, td.load, td.AutoTree
assert settings() == before
print(td.__file__, td.fit(torch.randn(99, 2).cumsum(1), factor="gaussian").structure)
assert not {"pandas", "sklearn", "matplotlib"} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(tmp_path))
    assert "0 -> 1" in output
