import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from edge.catalog.saved_state import Choices, Registered, SavedState, StateFile, Unregistered, default_state_dir
from edge.core.errors import EdgeError
from edge.core.traffic import Traffic

STATE = SavedState(
    registered=(Registered("net", "/srv/store/net.mar", "net.mar", ("1.0",)),),
    unregistered=(Unregistered("iris"), Unregistered("ranker", "2")),
    default_versions={"net": "1.0"},
    overrides={"net": {"1.0": {"minWorkers": 2, "maxBatchDelay": 1.5}}},
)
PRELUDE = "import sys; from edge.catalog.saved_state import *; file = StateFile(sys.argv[1])\n"


def test_format_1_still_opens(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures/state/format-1.json", tmp_path / "state.json")
    assert StateFile(str(tmp_path)).load() == (STATE, None)


def test_format_1_becomes_format_2_at_the_first_save_and_loses_nothing(tmp_path):
    fixtures, file = Path(__file__).parents[1] / "fixtures/state", StateFile(str(tmp_path))
    shutil.copy(fixtures / "format-1.json", tmp_path / "state.json")
    state, _ = file.load()
    assert (tmp_path / "state.json").read_bytes() == (fixtures / "format-1.json").read_bytes()
    traffic = Traffic(weights={"1": 90, "3": 10}, shadow="4", tolerance=0.01, ignore_top_class=True)
    state = state.with_choices("ranker", replace(state.choices("ranker"), traffic=traffic))
    file.save(state)
    assert json.loads((tmp_path / "state.json").read_text()) == json.loads((fixtures / "format-2.json").read_text())
    shutil.copy(fixtures / "format-2.json", tmp_path / "state.json")
    assert file.load() == (replace(STATE, traffic={"ranker": traffic}), None)


def test_only_saving_creates_the_folder(tmp_path):
    file = StateFile(str(tmp_path / "a/b"))
    assert file.load() == (SavedState(), None)
    assert os.listdir(tmp_path) == []
    file.save(STATE)
    assert file.load() == (STATE, None)


def test_each_damaged_file_is_kept(tmp_path):
    file = StateFile(str(tmp_path))
    contents = [b"", b'{"format": 1, "regis', b"{}", b'{"format": 1, "registered": 3}', b'{"format": "\xff"}']
    for number, content in enumerate(contents, 1):
        (tmp_path / "state.json").write_bytes(content)
        state, report = file.load()
        assert state == SavedState()
        assert f"kept as state.json.damaged-{number}" in report
    (tmp_path / "state.json").write_bytes(b"damaged while running")
    file.save(STATE)
    assert [path.read_bytes() for path in sorted(tmp_path.glob("*damaged*"))] == [*contents, b"damaged while running"]


@pytest.mark.parametrize("content", [b"", bytes(300), b'{"format": 1, "regis', b'{"format": 1, "unregistereb": []}'])
def test_the_copy_mends_a_damaged_file(tmp_path, content):
    file = StateFile(str(tmp_path))
    file.save(SavedState())
    file.save(STATE)
    (tmp_path / "state.json").write_bytes(content)
    state, report = file.load()
    assert state == STATE and "state.copy.json, is used" in report
    assert (tmp_path / "state.json.damaged-1").read_bytes() == content
    assert file.load() == (STATE, None)


def test_the_copy_stands_in_for_a_file_that_cannot_be_read(tmp_path):
    file = StateFile(str(tmp_path))
    file.save(STATE)
    (tmp_path / "state.json").unlink()
    (tmp_path / "state.json").mkdir()
    state, report = file.load()
    assert state == STATE and "cannot be read" in report


@pytest.mark.parametrize("copy", [None, b"damaged", b'{"format": 1}'])
def test_a_sound_file_wins_and_mends_its_copy(tmp_path, copy):
    shutil.copy(Path(__file__).parents[1] / "fixtures/state/format-1.json", tmp_path / "state.json")
    if copy:
        (tmp_path / "state.copy.json").write_bytes(copy)
    file = StateFile(str(tmp_path))
    assert file.load() == (STATE, None)
    (tmp_path / "state.json").write_bytes(b"")
    assert file.load()[0] == STATE


def test_deleting_the_file_starts_afresh(tmp_path):
    file = StateFile(str(tmp_path))
    file.save(STATE)
    (tmp_path / "state.json").unlink()
    assert file.load() == (SavedState(), None)
    assert os.listdir(tmp_path) == []


def test_a_newer_format_is_left_alone(tmp_path):
    (tmp_path / "state.json").write_text('{"format": 3, "more": []}')
    file = StateFile(str(tmp_path))
    assert "newer Edge" in file.load()[1]
    with pytest.raises(EdgeError, match="newer Edge"):
        file.save(STATE)
    assert (tmp_path / "state.json").read_text() == '{"format": 3, "more": []}'


def test_a_write_that_runs_out_of_room_fails_clearly_and_keeps_the_old_state(tmp_path):
    StateFile(str(tmp_path)).save(STATE)
    script = PRELUDE + "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20)); file.save(SavedState())"
    result = subprocess.run([sys.executable, "-B", "-c", script, tmp_path], capture_output=True, text=True)
    assert "EdgeError: the change cannot be saved in --state-dir: File too large" in result.stderr
    assert StateFile(str(tmp_path)).load() == (STATE, None)
    assert sorted(os.listdir(tmp_path)) == ["state.copy.json", "state.json"]


def test_a_folder_that_cannot_be_made_fails_without_its_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EdgeError, match="cannot be saved") as error:
        StateFile(str(tmp_path / "file/state")).save(STATE)
    assert str(tmp_path) not in str(error.value)


def test_what_was_saved_survives_kill_9(tmp_path):
    script = PRELUDE + (
        "for n in range(10**6):\n"
        " file.save(SavedState(default_versions={'m': str(n), 'filler': 'x' * 99999})); print(n, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as writer:
        acknowledged = [int(writer.stdout.readline()) for _ in range(10)][-1]
        writer.kill()
    state, report = StateFile(str(tmp_path)).load()
    assert report is None
    assert int(state.default_versions["m"]) >= acknowledged


def test_the_default_folder_belongs_to_the_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = default_state_dir(["a", "b"])
    assert Path(folder).parent == tmp_path / "edge"
    assert folder == default_state_dir([str(tmp_path / "b"), "./a/"]) != default_state_dir(["a"])
    assert os.listdir(tmp_path) == []


def test_one_models_choices_are_replaced_without_touching_the_others():
    for name in ("net", "iris", "ranker"):
        without = STATE.with_choices(name, Choices())
        assert without.choices(name) == Choices() != STATE.choices(name)
        restored = without.with_choices(name, STATE.choices(name))
        assert all(restored.choices(each) == STATE.choices(each) for each in ("net", "iris", "ranker"))
