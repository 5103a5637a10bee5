"""Sampling, the size of a kept call, and what the public interface costs to import."""

import subprocess
import sys

import pytest

from edge._native.batcher import Job
from edge.payloads.selection import Recorder, Selection, held_bytes
from edge.payloads.uri import read_uris
from edge.settings import Settings
from edge.tensors import Tensor
from edge.wire.client import encode_request
from edge.wire.oip import decode_request


@pytest.mark.parametrize("rate", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_each_place_in_a_batch_is_sampled_at_the_rate(rate, batch_size):
    selection = Selection(read_uris([f"logger://*?sample={rate}"], "")[0])
    batches = 320_000 // batch_size
    picked = [place for _ in range(batches) for place in selection.pick(range(batch_size))]
    for count, tries in ((len(picked), 320_000), (picked.count(0), batches), (picked.count(batch_size - 1), batches)):
        # Seven standard deviations.
        assert abs(count - rate * tries) <= 7 * (tries * rate * (1 - rate)) ** 0.5


def test_a_view_counts_as_the_whole_body_once():
    body, length = encode_request([Tensor(name, "UINT8", (8,), bytes(8)) for name in "ab"], binary=True)
    request = decode_request(b" " * 100_000 + body, b"%d" % (100_000 + length), "model", "")
    assert 100_000 < held_bytes(Recorder(Settings()).record(Job(request, None, 0))) < 105_000


def test_the_interface_imports_nothing_heavy():
    script = "import sys, edge.payloads as p; print(p.__all__, {'numpy', 'asyncio', 'edge.serving'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "['Context', 'Payload', 'PayloadProcessor'] set()\n"
