import shutil

import pytest

from edge.core.errors import LoadError
from tests.support import graphs
from tests.support.worker import load_file, load_here, write_warmup


def test_a_model_that_keeps_failing_is_not_copied_again_and_a_removed_file_stays_removed(tmp_path):
    path = graphs.save(graphs.affine(), tmp_path / "model.onnx")
    write_warmup(tmp_path, {"nonesuch": graphs.TABLE})
    with pytest.raises(LoadError, match="nonesuch"):
        load_file(path)
    (copy,) = (tmp_path / ".snapshot").rglob("model.onnx")
    with copy.open("rb"):
        inode = copy.stat().st_ino
        (tmp_path / "warmup.json").unlink()
        load_file(path)
        assert copy.stat().st_ino == inode
        graphs.save(graphs.mlp(), path)
        load_file(path)
        assert copy.read_bytes() == path.read_bytes()


def test_a_nearly_full_disk_gets_no_copy_and_the_model_loads(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=10 << 30, free=1 << 30))
    report = load_here(graphs.mlp((2048, 2048)), tmp_path, settings={"min_workers": 2, "device_type": "cpu"}).report
    assert "cannot keep a copy of its files (its disk is nearly full)" in report.warnings[0]
    assert report.fast_paths["sharedWeights"] == "Edge has no copy of the model's files"
    assert not (tmp_path / ".snapshot").exists()
