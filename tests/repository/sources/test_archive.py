import gzip
import io
import json
import os
import stat
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from edge.core.errors import LoadError
from edge.repository.sources.archive import MOST_ENTRIES, unpack
from edge.repository.sources.layout import discover
from tests.support.model_folders import GRAPH, lay_out, read, write


def archiver(folder, *arguments, config="batchSize: 4", graph="net.onnx"):
    write(folder / graph, GRAPH)
    write(folder / "custom.py", "")
    write(folder / "tuning.yaml", config)
    (folder / "store").mkdir(exist_ok=True)
    command = [Path(sys.executable).with_name("torch-model-archiver"), "--model-name", "net", "--version", "1.0"]
    command += ["--serialized-file", graph, "--handler", "custom.py", "--config-file", "tuning.yaml"]
    subprocess.run([*command, "--export-path", "store", *arguments], cwd=folder, check=True)
    return folder / "store"


def zipped(path, extra=(), **manifest):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        model = {"modelName": "net", "modelVersion": "1.0"} | manifest
        file.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": model}))
        file.writestr("model.onnx", GRAPH)
        for name, content in extra:
            file.writestr(name, content)
    return path


@pytest.mark.parametrize("form", ["default", "zip-store", "tgz", "no-archive"])
def test_every_format_of_the_real_archiver_is_read(tmp_path, form):
    (made,) = archiver(tmp_path, "--archive-format", form).iterdir()
    path = made.rename(made.with_name(made.name.replace("net", "renamed")))
    (spec,) = read(path)
    assert (spec.name, spec.version, spec.settings.handler, spec.settings.batch_size) == ("net", "1.0", "custom.py", 4)
    assert Path(spec.path).read_bytes() == GRAPH
    assert read(path) == [spec]


def test_a_pytorch_model_is_refused_with_how_to_export_it(tmp_path):
    with pytest.raises(LoadError, match=r"'net.pt' is not an ONNX model.*torch.onnx.export"):
        read(archiver(tmp_path, graph="net.pt"))


def test_keys_for_a_torchserve_handler_are_warnings_but_near_misses_are_not(tmp_path):
    config = "handler: {profile: true}\nmax_length: 5\nbatchSize: 2"
    (spec,) = read(archiver(tmp_path, "--handler", "image_classifier", config=config))
    assert (spec.settings.handler, len(spec.warnings)) == ("image_classifier", 2)
    with pytest.raises(LoadError, match="did you mean batchSize"):
        read(archiver(tmp_path, "--force", config="batchsize: 2"))


def test_the_config_can_take_away_the_handler_that_the_archiver_insists_on(tmp_path):
    assert read(archiver(tmp_path, "--handler", "object_detector", config="handler: null"))[0].settings.handler is None


def test_archives_of_one_name_are_its_versions(tmp_path):
    zipped(tmp_path / "store/a.mar", modelVersion="10.0")
    zipped(tmp_path / "store/b.mar", modelVersion="9.0")
    assert [spec.version for spec in read(tmp_path / "store")] == ["9.0", "10.0"]
    zipped(tmp_path / "store/c.mar", modelVersion="9.0")
    with pytest.raises(LoadError, match="share a version"):
        read(tmp_path / "store")


def test_new_content_is_unpacked_beside_the_old(tmp_path):
    (old,) = read(zipped(tmp_path / "net.mar"))
    (new,) = read(zipped(tmp_path / "net.mar", [("labels.txt", "a")]))
    assert new.path != old.path
    assert Path(old.path).exists()


def link_entry():
    entry = zipfile.ZipInfo("link")
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


@pytest.mark.parametrize(
    ("extra", "manifest", "cause"),
    [
        ([("../../escaped", "x")], {}, "points outside"),
        ([("..\\..\\escaped", "x")], {}, "points outside"),
        ([(link_entry(), "..")], {}, "is a link"),
        ([("big", bytes(200_000))], {}, "larger than the limit of 100000 bytes"),
        ([(f"{number}/", "") for number in range(MOST_ENTRIES)], {}, "entries"),
        ([("model.onnx/below", "x")], {}, "cannot be unpacked"),
        ([], {"serializedFile": "../other.onnx"}, "outside the archive"),
        ([], {"configFile": "gone.yaml"}, "missing"),
        ([], {"modelVersion": "1/2"}, "modelVersion '1/2' is not allowed"),
        ([], {"handler": "image_segmenter"}, "got 'image_segmenter'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_and_writes_nothing_outside(tmp_path, extra, manifest, cause):
    with pytest.raises(LoadError, match=cause) as error:
        read(zipped(tmp_path / "net.mar", extra, **manifest), limit_bytes=100_000)
    assert str(tmp_path) not in str(error.value)
    assert not [*tmp_path.rglob("escaped"), *tmp_path.rglob(".unpacking-*")]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_tar_archive_may_hold_only_plain_files(tmp_path, kind):
    entry = tarfile.TarInfo("net/link")
    entry.type, entry.linkname = kind, ".."
    with tarfile.open(tmp_path / "net.tgz", "w:gz") as file:
        file.addfile(entry, io.BytesIO())
    with pytest.raises(LoadError, match="is a link or a device"):
        read(tmp_path / "net.tgz")


def test_a_half_copied_archive_fails_only_its_own_model(tmp_path):
    path = zipped(lay_out(tmp_path, "good/model.onnx") / "net.mar")
    path.write_bytes(path.read_bytes()[:150])
    assert [source.name for source in discover(str(tmp_path))] == ["good", "net"]
    with pytest.raises(LoadError, match="half copied"):
        read(path)


FILES = {
    "MAR-INF/MANIFEST.json": b'{"model": {"modelName": "net", "modelVersion": "1"}}',
    "model.onnx": b"weights",
    "warmup.json": b"{}",
}


def tar_of(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as file:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            file.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def zip_of(files, method):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as file:
        for name, content in files.items():
            file.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


@pytest.mark.parametrize(
    "whole",
    [gzip.compress(tar_of(FILES), mtime=0), zip_of(FILES, zipfile.ZIP_DEFLATED), zip_of(FILES, zipfile.ZIP_STORED)],
    ids=["tgz", "zip", "zip-store"],
)
def test_no_flipped_bit_changes_what_is_unpacked(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    refused = 0
    for position, byte in enumerate(whole):
        damaged = whole[:position] + bytes([byte ^ 1 << position % 8]) + whole[position + 1 :]
        try:
            root = unpack(write(tmp_path / "net.mar", damaged), tmp_path / "unpacked", 10**6)
        except LoadError:
            refused += 1
        else:
            found = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}
            assert found == FILES, position
    assert len(whole) / 2 < refused < len(whole)


def test_a_tar_archive_is_read_to_its_checksum_and_its_last_entry(tmp_path):
    tar = tar_of(FILES)
    stored = gzip.compress(tar, compresslevel=0)
    for damaged, cause in [
        (stored.replace(b"weights", b"weighty"), "CRC check failed"),
        (stored[:-4], "ended before"),
        (gzip.compress(tar.replace(b"warmup.json", b"warmup.jsom")), "data follows"),
    ]:
        with pytest.raises(LoadError, match=f"'net.tar.gz' is damaged.*{cause}"):
            read(write(tmp_path / "net.tar.gz", damaged))
