"""The model that `edge score` asks: its columns, and its answers for some rows, however long the server is busy."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from edge._native import bare_json
from edge.core.errors import StartupError
from edge.core.tensors import Tensor, TensorSpec, from_array, to_array
from edge.host.http_client import HttpReply
from edge.tools.client import Client, NoAnswer
from edge.wire.schemas import ModelMetadata
from edge.wire.tables.columns import Table
from edge.wire.torchserve import row_fields

#: One row's outputs by name, as `/predictions` writes them.
Answer = dict[str, Any]

_HEADERS = {"Content-Type": "application/json", "Priority": "u=7"}
# 429 and 502 are how a proxy says the same.
_TRY_AGAIN = (429, 502, 503)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0


class RemoteModel:
    """Safe for any thread. Every failure is a StartupError."""

    def __init__(
        self, client: Client, name: str, version: str, patience_s: float, on_wait: Callable[[str], None]
    ) -> None:
        """`on_wait` is told why the server cannot answer, and then "" once it does."""
        self._client, self._patience_s, self._on_wait = client, patience_s, on_wait
        self._has_answered = False
        self._stopped = threading.Event()
        self._name, self._version = quote(name, safe=""), quote(version, safe="")

    def describe(self) -> tuple[Table, str]:
        """Its columns, and the hash of its files. Raises BadRequest if it takes no table.

        From then on only that version is asked, so that neither a traffic split nor a new default mixes the answers.
        """
        metadata = self._get("", ModelMetadata)
        self._version = quote(metadata.properties.get("version", ""), safe="") or self._version
        inputs = self._get("/config", dict[str, Any]).get("input", ())
        optional = {each["name"] for each in inputs if each.get("optional")}
        specs: list[TensorSpec] = []
        columns: tuple[str, ...] = ()
        for each in metadata.inputs:
            names = each.parameters.columns if each.parameters else ()
            # Metadata gives an input of any rank one axis.
            shape = None if names and each.shape == (-1,) else each.shape
            specs.append(TensorSpec(each.name, each.datatype, shape, each.name in optional))
            columns = names or columns
        return Table(specs, columns), metadata.properties.get("content_hash", "")

    def answers(self, numbers: Sequence[int], tensors: list[Tensor]) -> list[Answer]:
        """One for each row. Rows that are refused together are sent again in halves, to find the one at fault."""
        fields = row_fields(tensors, [TensorSpec(each.name, each.datatype, None) for each in tensors])
        path = f"/predictions/{self._name}" + (self._version and f"/{self._version}")
        reply = self._call("POST", path, b'{"instances":[%b]}' % bare_json.write(fields, len(numbers)))
        if reply.status in (400, 413) and len(numbers) > 1:
            halves = slice(len(numbers) // 2), slice(len(numbers) // 2, None)
            return [answer for half in halves for answer in self.answers(numbers[half], _rows_of(tensors, half))]
        rows = f"rows {numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else f"row {numbers[0]}"
        if reply.status != 200:
            raise StartupError(f"{rows}: {_refusal(reply)}")
        try:
            answers = json.loads(reply.body)["predictions"]
        except (ValueError, KeyError, TypeError):
            answers = None
        if not isinstance(answers, list) or [type(answer) for answer in answers] != [dict] * len(numbers):
            raise StartupError(f"{rows}: the model does not give one answer for each row, or it has a handler")
        return answers

    def stop(self) -> None:
        """Ends every wait for the server."""
        self._stopped.set()

    def _get(self, ending: str, kind: Any) -> Any:
        path = f"/v2/models/{self._name}" + (self._version and f"/versions/{self._version}")
        reply = self._call("GET", path + ending, b"")
        if reply.status != 200:
            raise StartupError(_refusal(reply))
        try:
            return msgspec.json.decode(reply.body, type=kind)
        except msgspec.DecodeError:
            raise StartupError(f"{self._client.name} does not answer as Edge does; check --url") from None

    def _call(self, method: str, path: str, body: bytes) -> HttpReply:
        deadline, pause_s = None, _FIRST_PAUSE_S
        while True:
            try:
                reply = self._client.call(method, path, body, _HEADERS)
            except NoAnswer as error:
                # Before its first answer, a wrong address is likelier than a restart.
                if not self._has_answered:
                    raise
                reason = f"no answer: {error.reason}"
            else:
                self._has_answered = True
                if reply.status not in _TRY_AGAIN:
                    if deadline is not None:
                        self._on_wait("")
                    return reply
                reason = _refusal(reply)
            deadline = deadline or time.monotonic() + self._patience_s
            if time.monotonic() >= deadline:
                raise StartupError(f"the server has not recovered in {self._patience_s:g} s (--retry-for): {reason}")
            self._on_wait(reason)
            if self._stopped.wait(pause_s):
                raise StartupError("stopped")
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _rows_of(tensors: list[Tensor], rows: slice) -> list[Tensor]:
    return [from_array(each.name, each.datatype, to_array(each)[rows]) for each in tensors]


def _refusal(reply: HttpReply) -> str:
    try:
        fields = json.loads(reply.body)
        text = fields.get("message") or fields["error"]
    except (ValueError, KeyError, AttributeError):
        text = reply.body[:200].decode(errors="replace")
    return f"the server answered {reply.status}: {text}"
