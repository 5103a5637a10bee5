"""The requests to send: the user's own, or the first that the model accepts of its `warmup.json` and made-up ones."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from urllib.parse import quote

from msgspec import DecodeError, Struct

from edge.core.errors import StartupError
from edge.core.spec import ModelSpec
from edge.core.tensors import Tensor, from_array, numpy_dtype
from edge.host.logs import printable
from edge.repository.folders import entries, find_file
from edge.telemetry.status import InputStatus
from edge.tools.tune.load import HOST
from edge.tools.tune.server import Running
from edge.wire.client import as_whole_sequence, encode_request
from edge.wire.framing import HEADER_LENGTH
from edge.wire.tables.known_answers import records_text
from edge.wire.warmup import has_records, load_warmup

_MOST_FILES_OF_A_FOLDER = 64
#: Above this, a client that cares for speed sends binary tensors.
_JSON_UP_TO_BYTES = 4096
_TABLE_TYPES = {".csv": "text/csv", ".tsv": "text/csv"}
#: What tells an infer request from records.
_INPUTS_KEY = re.compile(rb'"inputs"\s*:\s*\[\s*[{\]]')
_TEXT = "The server answers each request as soon as a worker is free to run the model."


class Call(Struct, frozen=True):
    label: str
    path: str
    headers: dict[str, str]
    body: bytes

    def encoded(self) -> bytes:
        headers = {"Host": HOST, "Content-Length": str(len(self.body)), **self.headers}
        lines = [f"POST {self.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        return "\r\n".join(lines).encode() + self.body


def read_inputs(spec: ModelSpec, given: Sequence[str]) -> list[Call]:
    """Each of `given` is a file or a folder of files. Raises StartupError."""
    calls = []
    for path in map(Path, given):
        try:
            files = [entry for entry in entries(path) if entry.is_file()] if path.is_dir() else [path]
            if not files:
                raise StartupError(f"--input {path}: the folder holds no files")
            for file in files[:_MOST_FILES_OF_A_FOLDER]:
                calls.append(_of_file(spec, file))
        except OSError as error:
            raise StartupError(f"--input {error.filename or path}: {error.strerror}") from None
    return calls


def accepted(running: Running, spec: ModelSpec, given: list[Call]) -> list[Call]:
    """Requests that the model has answered once each. Raises StartupError."""
    for call in given:
        if refusal := _refusal(running, _as_step(spec, call, 1)):
            raise StartupError(f"--input {call.label}: {refusal}")
    if given:
        return given
    refusal = ""
    for call in _guesses(spec, running.status().sample_inputs or ()):
        if not (refusal := _refusal(running, _as_step(spec, call, 1))):
            return [call]
    if spec.settings.handler:
        raise StartupError(f"no input can be made up for the handler of {spec.name}; give a file with --input")
    raise StartupError(f"{spec.name} accepts no made-up input ({refusal}); give an infer request with --input")


def encoded(spec: ModelSpec, calls: list[Call], most_in_flight: int) -> list[bytes]:
    """To be sent in turn. Steps of one sequence would wait for each other, so each in flight has one of its own."""
    count = max(len(calls), most_in_flight if spec.sequencing else 0)
    return [_as_step(spec, calls[index % len(calls)], index + 1).encoded() for index in range(count)]


def _as_step(spec: ModelSpec, call: Call, number: int) -> Call:
    """For a sequence model, as a whole sequence. A body that cannot be read is left for the server to refuse."""
    if spec.sequencing is None:
        return call
    end = int(call.headers.get(HEADER_LENGTH, len(call.body)))
    try:
        envelope = as_whole_sequence(call.body[:end], spec.sequencing.id_for(number))
    except DecodeError:
        return call
    length = {HEADER_LENGTH: str(len(envelope))} if HEADER_LENGTH in call.headers else {}
    return Call(call.label, call.path, call.headers | length, envelope + call.body[end:])


def _refusal(running: Running, call: Call) -> str:
    status, _, body = running.call("POST", call.path, call.body, call.headers)
    return "" if status == 200 else f"the reply was {status} {printable(body[:400].decode(errors='replace'))}"


def _of_file(spec: ModelSpec, file: Path) -> Call:
    body, suffix = file.read_bytes(), file.suffix.lower()
    if not spec.settings.handler and (suffix in _TABLE_TYPES or not _INPUTS_KEY.search(body)):
        return _of_table(spec, str(file), body, _TABLE_TYPES.get(suffix, "application/json"))
    return _call(spec, str(file), body, is_json=not spec.settings.handler or suffix == ".json")


def _of_table(spec: ModelSpec, label: str, body: bytes, content_type: str) -> Call:
    return Call(label, f"/predictions/{quote(spec.name)}", {"Content-Type": content_type}, body)


def _call(spec: ModelSpec, label: str, body: bytes, *, is_json: bool) -> Call:
    name = quote(spec.name)
    path = f"/predictions/{name}" if spec.settings.handler else f"/v2/models/{name}/infer"
    return Call(label, path, {"Content-Type": "application/json" if is_json else "application/octet-stream"}, body)


def _guesses(spec: ModelSpec, inputs: Sequence[InputStatus]) -> Iterator[Call]:
    if warmup := find_file("warmup.json", spec.folders):
        if has_records(data := Path(warmup).read_bytes()):
            yield _of_table(spec, "warmup.json", records_text(data), "application/json")
        else:
            yield _of_tensors(spec, "warmup.json", load_warmup(data).inputs)
    if spec.settings.handler in ("text_embedder", "text_classifier"):
        yield _call(spec, f"a made-up text of {len(_TEXT.split())} words", _TEXT.encode(), is_json=False)
    elif spec.settings.handler == "reranker":
        yield _call(spec, "a made-up query and passage", f'["What is it?", "{_TEXT}"]'.encode(), is_json=False)
    elif spec.settings.handler in ("image_classifier", "object_detector"):
        yield _call(spec, "a made-up JPEG of 640x480", _photo(), is_json=False)
    elif not spec.settings.handler:
        # Integers are often indices, and every table has one of these rows.
        for integer in (1, 0):
            yield _of_tensors(spec, "made-up", [_made_up(each, integer) for each in inputs])


def _of_tensors(spec: ModelSpec, origin: str, tensors: list[Tensor]) -> Call:
    binary = bool(spec.settings.handler) or sum(len(tensor.data) for tensor in tensors) > _JSON_UP_TO_BYTES
    # Triton's clients send these only as binary.
    binary = binary or any(tensor.datatype in ("FP16", "BF16") for tensor in tensors)
    body, header_bytes = encode_request(tensors, binary=binary)
    shapes = ", ".join(f"{tensor.name} {tensor.datatype} {list(tensor.shape)}" for tensor in tensors)
    headers = {HEADER_LENGTH: str(header_bytes)} if header_bytes else {"Content-Type": "application/json"}
    label = f"{origin}: {shapes}, as {'binary' if binary else 'JSON'}"
    return Call(label, f"/v2/models/{quote(spec.name)}/infer", headers, body)


def _made_up(spec: InputStatus, integer: int) -> Tensor:
    import numpy as np

    count, is_mask = math.prod(spec.shape), "mask" in spec.name.lower()
    if spec.datatype == "BYTES":
        flat = np.full(count, _TEXT, dtype=object)
    elif is_mask or not spec.datatype.startswith(("FP", "BF")):
        flat = np.full(count, 1 if is_mask else integer)
    else:
        flat = np.random.default_rng(0).random(count)
    return from_array(spec.name, spec.datatype, flat.astype(numpy_dtype(spec.datatype)).reshape(spec.shape))


def _photo() -> bytes:
    """Smooth, so that it costs about as much to decode as a real one."""
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (80, 60), Random(0).randbytes(80 * 60 * 3)).resize((640, 480)).save(file, "JPEG")
    return file.getvalue()
