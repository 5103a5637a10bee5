"""The body of a management call, as editors save it."""

import pytest
from msgspec import Struct

from edge.api.torchserve.management_forms import read_parameters
from edge.core.errors import BadRequest


class Scale(Struct):
    min_worker: int = 1


@pytest.mark.parametrize("text", ['\r\n{"min_worker": 3}\r\n', "min_worker=3"])
def test_a_byte_order_mark_is_dropped(text):
    assert read_parameters(Scale, b"", text.encode("utf-8-sig")).min_worker == 3


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_json_is_refused_by_name(encoding):
    with pytest.raises(BadRequest, match="found UTF-16"):
        read_parameters(Scale, b"", '{"min_worker": 3}'.encode(encoding))
