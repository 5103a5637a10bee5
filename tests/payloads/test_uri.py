"""Processor URIs."""

import subprocess

import pytest

from edge.core.errors import StartupError
from edge.core.inference import GRPC_INFER
from edge.payloads.uri import read_uris
from tests.support.server import EDGE, FREE_PORTS


def read(uri):
    return read_uris([uri], "/state")[0]


@pytest.mark.parametrize(
    ("uri", "model", "method"),
    [
        ("logger://*", "", ""),
        ("logger:///*?mymodel", "mymodel", ""),
        ("logger://*?*#*", "", ""),
        ("logger:///*?mymodel#predict", "mymodel", ""),
        (f"http://host:8080/consumer/kserve/v2?my%20model#{GRPC_INFER}", "my model", GRPC_INFER),
        ("file:///tmp/x?sample=0.5&iris#ModelInfer", "iris", GRPC_INFER),
    ],
)
def test_modelmesh_forms_select_by_model_and_method(uri, model, method):
    assert (read(uri).model, read(uri).method) == (model, method)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("kafka://user:hunter2@host?token=hunter2", "unknown scheme 'kafka'; the schemes are logger, file"),
        ("kafka://host?password=p@hunter2", "unknown scheme 'kafka'"),
        ("kafka://user:hunter2#x@host", "unknown method"),
        ("/var/captures", "expected a URI"),
        ("file://captures", "absolute path"),
        ("file:captures", "absolute path"),
        ("logger://*?sampel=1", "unknown option 'sampel'"),
        ("python:json:Class?edge_rate=1", "unknown option 'edge_rate'; names that begin with edge_ are reserved"),
        ("http://user:hunter2@host/?edge_rate=1", "are reserved"),
        ("logger://*?sample=5", "sample is '5'; expected a number from 0 to 1"),
        ("logger://*?sample=nan", "sample is 'nan'"),
        ("logger://*?errors_only=maybe", "expected true/false"),
        ("logger://*?a&b", "names 2 models"),
        ("logger://*#Infer", "unknown method"),
        ("file:///x?max_bytes=1", "max_bytes is '1'"),
        ("http://user:hunter2@host:port/", "expected a host"),
        ("http://user:hunter2/x@host/", "expected a host"),
        ("http:///path", "expected a host"),
        ("python:module", "expected python:package.module:Class"),
        ("python:not_installed.sub:Class", "no module named 'not_installed'"),
    ],
)
def test_a_mistake_is_named_without_the_credentials(uri, message):
    with pytest.raises(StartupError) as caught:
        read(uri)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_labels_are_unique_and_folders_are_not_shared():
    specs = read_uris(["https://u:p@host:1/secret?key=k", "https://host:1/b", "file:///a", "file:///b"], "/state")
    assert [spec.label for spec in specs] == ["https://host:1", "https://host:1 (2)", "file", "file (2)"]
    with pytest.raises(StartupError, match="a folder of its own"):
        read_uris(["file:///a?x", "file:///a/?y"], "/state")


def test_a_spool_keeps_its_name_across_releases_and_tuning():
    assert read("http://host/in").folder == "/state/spool/307d1aa662e7e113"
    assert read("http://u:p@host/in?sample=0.1&max_bytes=9999").folder == read("http://host/in").folder
    assert read("http://host/in?tenant=b").folder != read("http://host/in").folder


@pytest.mark.parametrize("uri", ["kafka://host", "file:///dev/null/captures"])
def test_the_server_refuses_to_start_in_one_line(uri, tmp_path):
    command = [*EDGE, "serve", "--state-dir", tmp_path, "--payload-processor", uri]
    result = subprocess.run(command, env=FREE_PORTS, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("edge: --payload-processor")
    assert result.stderr.count("\n") == 1
