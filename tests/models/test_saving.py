import copy
import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, chain, mixed_rows, shaken

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow"])
def test_format_1_opens_with_the_same_scores(factor, device):
    record = json.loads((DATA / "format-1.json").read_text())
    model = td.load(DATA / f"format-1-{factor}.safetensors", device=device)
    assert_close(model().log_prob(torch.tensor(record["rows"])), torch.tensor(record[factor]), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ["clusters", "logistic"])
def test_format_2_opens_with_the_same_scores(name, device):
    record, model = (
        json.loads((DATA / "format-2.json").read_text())[name],
        td.load(DATA / f"format-2-{name}.safetensors", device=device),
    )
    assert model().log_prob(torch.tensor(record["rows"])).tolist() == pytest.approx(record["scores"], abs=1e-4)


def test_a_format_2_table_opens_with_nearly_the_same_scores(device):
    record = json.loads((DATA / "format-2.json").read_text())["table"]
    table = td.load(DATA / "format-2-table.safetensors", device=device)
    assert table.score(pd.DataFrame(record["rows"])) == pytest.approx(record["scores"], abs=0.5)


def test_names_and_the_random_stream_survive_loading(tmp_path):
    td.TreeDensity(td.Structure([(), (0,)], names=["é", 7])).save(tmp_path / "model")
    state = torch.get_rng_state()
    assert td.load(tmp_path / "model").structure.names == ("é", 7)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: pickle.dumps(print), "not a model file"),
        (lambda data: data.replace(b'format\\":3', b'format\\":9'), "format 9, from a later version"),
        (lambda data: data.replace(b"[[],[0],[1]]", b"[[],[0],[0]]"), "damaged"),
        (lambda data: safetensors.torch.save({"a": torch.zeros(1)}), "not a tree_density model"),
    ],
)
def test_bad_files_say_what_is_wrong(tmp_path, spoil, message):
    path = tmp_path / "model"
    td.TreeDensity(chain(3), factor="gaussian").save(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        td.load(path)


def test_no_changed_byte_gives_another_model(tmp_path):
    path, model = tmp_path / "model", shaken(td.TreeDensity(td.Structure([(), (0,)], ["a", "b"]), factor="gaussian"))
    model.save(path)
    whole, refused = path.read_bytes(), set()
    for place, byte in enumerate(whole):
        path.write_bytes(whole[:place] + bytes([byte ^ 1]) + whole[place + 1 :])
        try:
            loaded = td.load(path)
        except ValueError:
            refused.add(place)
        else:
            assert loaded.description() == model.description()
            assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    name = whole.index(b"checksum")  # without that key, the rest is an intact file of the older kind
    assert refused == set(range(len(whole))) - set(range(name, name + len("checksum")))


def test_a_damaged_table_model_is_refused(tmp_path):
    path, data = tmp_path / "model", pd.DataFrame({"größe": torch.randn(50).tolist(), "kind": ["a", "b"] * 25})
    td.fit_table(data, factor="gaussian").save(path)
    assert list(td.load(path).sample(1).columns) == ["größe", "kind"]
    whole = path.read_bytes()
    for damaged in whole.replace(b"kind", b"mind"), whole[:-1] + bytes([whole[-1] ^ 1]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="checksum"):
            td.load(path)


@pytest.mark.skipif(os.name != "posix", reason="elsewhere SIGTERM cannot be caught")
def test_sigterm_during_a_write_leaves_only_the_earlier_file(tmp_path):
    (path := tmp_path / "model").write_text("earlier")
    program = """
import signal, sys
from tree_density.files import replacing
with replacing(sys.argv[1]) as partial:
    partial.write_text("half")
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", program, path], cwd=DATA.parents[1]).returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_saving_from_any_thread_leaves_the_signal_handler_as_it_was(tmp_path):
    model, handler = td.TreeDensity(chain(2)), signal.getsignal(signal.SIGTERM)
    model.save(tmp_path / "main")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.save, tmp_path / "other").result()
    assert signal.getsignal(signal.SIGTERM) == handler
    assert (tmp_path / "main").read_bytes() == (tmp_path / "other").read_bytes()


def test_interrupted_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    path = tmp_path / "model"
    td.TreeDensity(chain(2)).save(path)
    before = path.read_bytes()

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        td.TreeDensity(chain(3)).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_loaded_model_does_not_depend_on_its_file(tmp_path):
    model, path, x = shaken(td.TreeDensity(chain(2))), tmp_path / "model", torch.randn(4, 2).cpu()
    model.save(path)
    loaded = td.load(path)
    path.write_bytes(b"")
    assert_close(loaded().log_prob(x), model().log_prob(x).cpu())


def test_state_dicts_and_copies_give_the_same_scores():
    x = mixed_rows(200)
    model = td.fit(x, training=BRIEF)
    fresh = td.TreeDensity(model.structure, discrete=model.discrete).double()
    fresh.load_state_dict(model.state_dict())
    for other in fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other().log_prob(x), model().log_prob(x))


def test_state_dict_of_another_structure_is_refused():
    model = td.TreeDensity([(0, 1), (0, 2)])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="another structure"):
        model.load_state_dict(shaken(td.TreeDensity(chain(3))).state_dict())
    assert_close(model.state_dict(), before)
