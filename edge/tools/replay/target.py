"""Sends one captured request to a server again."""

import time
from collections.abc import Sequence
from urllib.parse import quote

import msgspec

from edge.core.errors import EdgeError, quoted
from edge.core.inference import REPLAY_HEADER
from edge.core.tensors import Tensor
from edge.payloads.messages import Call
from edge.tools.client import Client
from edge.wire.client import decode_response, encode_request
from edge.wire.framing import HEADER_LENGTH

_BUSY_DELAYS_S = (0.1, 0.5, 2.0)


class Refused(Exception):
    """This request got an error."""


def infer(client: Client, model: str, version: str, call: Call, outputs: Sequence[str] = ()) -> list[Tensor]:
    """With no `outputs`, it asks for all."""
    path = f"/v2/models/{quote(model, safe='')}"
    path += f"/versions/{quote(version, safe='')}/infer" if version else "/infer"
    body, header_length = encode_request(call.inputs, binary=True, outputs=outputs)
    headers = {REPLAY_HEADER.decode(): quote(call.id, safe="")}
    if header_length is not None:
        headers[HEADER_LENGTH] = str(header_length)
    reply, content = client.call("POST", path, body, headers)
    for delay_s in _BUSY_DELAYS_S:
        if reply.status != 503:
            break
        time.sleep(delay_s)
        reply, content = client.call("POST", path, body, headers)
    if reply.status != 200:
        raise Refused(f"{reply.status}: {_message(content)}")
    try:
        return decode_response(content, reply.getheader(HEADER_LENGTH))
    except EdgeError as error:
        raise Refused(f"the reply cannot be read: {error}") from None


def _message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"])[:300]
    except (ValueError, TypeError, KeyError, RecursionError):
        return quoted(content.decode(errors="replace"))
