"""Answers a batch of files: preprocess each, run like ones together, postprocess each, and keep failures apart."""

import inspect
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge.core.errors import HANDLER_MISTAKE, BadRequest, quoted
from edge.core.inference import Batching
from edge.core.spec import ModelSpec
from edge.core.tensors import REPLY_OUTPUTS, Signature, Tensor, TensorSpec, numpy_dtype, pack_strings, unpack_strings
from edge.handler import BadInput, Response
from edge.ipc.messages import RowFailure
from edge.runtime.failures import classify
from edge.runtime.model import Arrays, Model, RunFailure
from edge.wire.torchserve_form import FORM_INPUT, QUERY_INPUT, decode_form, decode_query, is_content_type

_DEFAULT_FILES = 32
_TRACEBACK_INTERVAL_S = 5.0
_MESSAGE_CHARS = 1000
_MISTAKE = f" ({HANDLER_MISTAKE})"
#: These are the front's to deal with: it replaces the worker, or tries fewer files.
_WHOLE_BATCH = ("fatal", "out_of_memory")

#: The body and its content type.
Reply = tuple[bytes, bytes]


class BrokenContract(Exception):
    """The handler is at fault, and the message is fit to show a caller."""

    def __init__(self, message: str, *, may_be_data: bool = False) -> None:
        super().__init__(message)
        #: Other data might have kept the contract.
        self.may_be_data = may_be_data


class Feed(Struct, frozen=True):
    """One file, made ready for the model."""

    inputs: Arrays
    #: The underscore entries, which go to `postprocess`.
    notes: dict[str, Any]
    #: The first axis that all inputs share; 0 if there is none, and then the feed runs alone.
    rows: int


class Steps(Protocol):
    """What built-in handlers have in common with `edge.handler.Handler`."""

    def preprocess(self, data: bytes) -> Mapping[str, Any]: ...

    def postprocess(self, outputs: Mapping[str, NDArray[Any]]) -> object: ...


class HandledModel:
    """A model with its handler around it. Its signature is the handler's: files in, replies out."""

    def __init__(self, spec: ModelSpec, model: Model, handler: Steps) -> None:
        parameters = list(inspect.signature(handler.preprocess).parameters)[1:]
        #: The inputs besides the file. Each is a parameter of `preprocess`.
        self._extras = [name for name in (FORM_INPUT, QUERY_INPUT) if name in parameters]
        self.signature = Signature(
            inputs=tuple(TensorSpec(name, "BYTES", (-1,)) for name in ("data", *self._extras)),
            outputs=REPLY_OUTPUTS,
            shares_rows=True,
            text_only=False,
        )
        self.allows_get = getattr(handler, "allow_get", False) is True
        self.on_run: Callable[[], None] = lambda: None
        #: The time in the handler's own steps, for the latest batch.
        self.preprocess_s = self.postprocess_s = 0.0
        self._name = spec.name
        self._model = model
        self._handler = handler
        self._run_rows = model.batching.size
        self._next_traceback = 0.0
        self._tracebacks_skipped = 0
        files = spec.settings.batch_size
        if files == 0:
            self.batching = Batching(0, "batchSize is 0")
        else:
            runs = "share a run" if self._run_rows else "run one at a time"
            reason = f"the handler's files {runs}: {model.batching.reason}"
            # Files are independent, so a request with many is always split, and no run outgrows its timeout.
            is_serial = files is None and not self._run_rows
            self.batching = Batching(files or _DEFAULT_FILES, reason, splits=True, is_serial=is_serial)

    def answer(self, inputs: list[Tensor]) -> tuple[list[Tensor], tuple[RowFailure, ...]]:
        """Raises `RunFailure` only for a broken device or a lack of memory."""
        replies, failures = self.answer_files(*(unpack_strings(tensor.data) for tensor in inputs))
        outputs = [
            Tensor(spec.name, "BYTES", (len(replies),), pack_strings(reply[part] for reply in replies))
            for part, spec in enumerate(self.signature.outputs)
        ]
        return outputs, failures

    def answer_files(
        self, files: Sequence[bytes], *extras: Sequence[bytes]
    ) -> tuple[list[Reply], tuple[RowFailure, ...]]:
        results: dict[int, Reply | RowFailure] = {}
        self.preprocess_s = self.postprocess_s = 0.0
        # A small file can make large tensors, so a request with thousands of them is never preprocessed at once.
        step = self.batching.size or 1
        for start in range(0, len(files), step):
            feeds, began = {}, time.perf_counter()
            for row, data in enumerate(files[start : start + step], start):
                try:
                    feeds[row] = self._preprocess(data, [extra[row] for extra in extras])
                except Exception as error:
                    results[row] = self._failure(row, "preprocess", error)
            self.preprocess_s += time.perf_counter() - began
            for group in self._groups(feeds):
                results.update(self._run(group))
                self.on_run()
        ordered = [results[row] for row in range(len(files))]
        replies = [(b"", b"") if isinstance(result, RowFailure) else result for result in ordered]
        return replies, tuple(result for result in ordered if isinstance(result, RowFailure))

    def _preprocess(self, data: bytes, extras: list[bytes]) -> Feed:
        try:
            extra = {
                name: decode_form(encoded, data) if name == FORM_INPUT else decode_query(encoded)
                for name, encoded in zip(self._extras, extras, strict=True)
            }
        except BadRequest as error:
            raise BadInput(str(error)) from None
        return _checked_feed(self._handler.preprocess(data, **extra), self._model.signature)

    def _groups(self, feeds: dict[int, Feed]) -> Iterator[dict[int, Feed]]:
        filling: dict[object, dict[int, Feed]] = {}
        for row, feed in feeds.items():
            if not 0 < feed.rows < self._run_rows:
                yield {row: feed}
                continue
            key = tuple(array.shape[1:] for array in feed.inputs.values())
            if key in filling and sum(mate.rows for mate in filling[key].values()) + feed.rows > self._run_rows:
                yield filling.pop(key)
            filling.setdefault(key, {})[row] = feed
        yield from filling.values()

    def _run(self, group: dict[int, Feed]) -> Iterator[tuple[int, Reply | RowFailure]]:
        shares = self._run_together(list(group.values())) if len(group) > 1 and self._run_rows else None
        for index, (row, feed) in enumerate(group.items()):
            try:
                outputs = shares[index] if shares else self._model.run(feed.inputs)
            except RunFailure as failure:
                if failure.kind in _WHOLE_BATCH:
                    raise
                yield row, RowFailure(row, failure.kind == "rejected", failure.message)
            else:
                yield row, self._reply(row, outputs | feed.notes)

    def _run_together(self, feeds: list[Feed]) -> list[Arrays] | None:
        """Each feed's rows of the outputs, or None if the feeds must run alone."""
        joined = {name: np.concatenate([feed.inputs[name] for feed in feeds]) for name in feeds[0].inputs}
        try:
            outputs = self._model.run(joined)
        except RunFailure as failure:
            if failure.kind in _WHOLE_BATCH:
                raise
            return None
        ends = np.cumsum([feed.rows for feed in feeds]).tolist()
        for name, array in outputs.items():
            if array.shape[:1] != (ends[-1],):
                self._run_rows = 0
                self._log(f"output {name!r} has shape {list(array.shape)} for {ends[-1]} rows; files now run alone")
                return None
        return [
            {name: array[end - feed.rows : end] for name, array in outputs.items()}
            for feed, end in zip(feeds, ends, strict=True)
        ]

    def _reply(self, row: int, outputs: Arrays) -> Reply | RowFailure:
        began = time.perf_counter()
        try:
            return _encoded(self._handler.postprocess(outputs))
        except Exception as error:
            return self._failure(row, "postprocess", error)
        finally:
            self.postprocess_s += time.perf_counter() - began

    def _failure(self, row: int, step: str, error: Exception) -> RowFailure:
        if isinstance(error, BadInput):
            message = str(error)[:_MESSAGE_CHARS].encode(errors="backslashreplace").decode()
            return RowFailure(row, True, message or "the handler refused the data")
        self._log_traceback(step, error)
        if isinstance(error, BrokenContract):
            return RowFailure(row, False, f"the handler's {error}{'' if error.may_be_data else _MISTAKE}")
        # These two quote the value that they choke on, so their text may be a caller's, who must not end the worker.
        if not isinstance(error, ValueError | LookupError):
            failure = classify(error)
            if failure.kind in _WHOLE_BATCH:
                raise failure from error
        # By postprocess, the data has been through the model, and so was of the right kind.
        blame = _MISTAKE if (step == "postprocess" and not isinstance(error, OSError)) or _is_typo(error) else ""
        return RowFailure(
            row, False, f"the handler's {step} raised {type(error).__name__}{blame}; see the server's log"
        )

    def _log_traceback(self, step: str, error: Exception) -> None:
        now = time.monotonic()
        if now < self._next_traceback:
            self._tracebacks_skipped += 1
            return
        skipped = f" ({self._tracebacks_skipped} earlier failures not shown)" if self._tracebacks_skipped else ""
        self._next_traceback, self._tracebacks_skipped = now + _TRACEBACK_INTERVAL_S, 0
        lines = "".join(traceback.format_exception(error)).splitlines()
        shown = "\n".join(line[:_MESSAGE_CHARS] for line in (lines if len(lines) < 200 else lines[:100] + lines[-100:]))
        self._log(f"the handler's {step} failed{skipped}\n{shown}")

    def _log(self, text: str) -> None:
        print(f"model {self._name}: {text}", file=sys.stderr, flush=True)


def _checked_feed(returned: object, signature: Signature) -> Feed:
    """Checks what `preprocess` returned against the model's signature."""
    if not isinstance(returned, Mapping):
        raise BrokenContract(f"preprocess returned {type(returned).__name__}; expected a dict of arrays by input name")
    rest = dict(returned)
    names = [spec.name for spec in signature.inputs]
    inputs = {}
    for spec in signature.inputs:
        if spec.name in rest:
            inputs[spec.name] = _checked_array(rest.pop(spec.name), spec)
        elif not spec.optional:
            raise BrokenContract(f"preprocess returned no input {spec.name!r}; the model takes {names}")
    for name in rest:
        if not (isinstance(name, str) and name.startswith("_")):
            raise BrokenContract(f"preprocess returned the unknown input {name!r}; the model takes {names}")
    first_axes = {array.shape[0] if array.ndim else 0 for array in inputs.values()}
    # The probe ran without optional inputs, so nothing says that their first axis counts rows.
    overrides = any(spec.optional and spec.name in inputs for spec in signature.inputs)
    return Feed(inputs, rest, first_axes.pop() if len(first_axes) == 1 and not overrides else 0)


def _checked_array(value: object, spec: TensorSpec) -> NDArray[Any]:
    given = f"preprocess returned input {spec.name!r}"
    if not isinstance(value, np.ndarray | np.generic):
        raise BrokenContract(f"{given} as {type(value).__name__}; expected a numpy array")
    # A copy, because a handler that reuses a buffer would otherwise give every caller the last one's input.
    array = np.array(value, order="C")
    if spec.datatype == "BYTES":
        if not all(isinstance(item, str) for item in array.flat):
            raise BrokenContract(f"{given} with elements that are not str")
        array = array.astype(object)
    elif array.dtype != numpy_dtype(spec.datatype):
        raise BrokenContract(f"{given} as {array.dtype}; the model takes {numpy_dtype(spec.datatype)}")
    if spec.shape is not None:
        if array.ndim != len(spec.shape):
            message = f"{given} with shape {list(array.shape)}; the model takes {list(spec.shape)}"
            raise BrokenContract(message, may_be_data=True)
        # Datatype and rank are written in the handler, but sizes usually come from the file.
        if any(wanted not in (-1, size) for size, wanted in zip(array.shape, spec.shape, strict=True)):
            raise BadInput(
                f"the data gives input {spec.name!r} the shape {list(array.shape)}; the model takes {list(spec.shape)}"
            )
    return array


def _is_typo(error: Exception) -> bool:
    if isinstance(error, AttributeError):
        # A decoder gives None for data that it cannot read, and JSON may hold another type than was expected.
        is_parsed = type(error.obj) in (dict, list, str, int, float, bool)
        fits_another = is_parsed and any(hasattr(kind, error.name or "") for kind in (dict, list, str))
        return error.obj is not None and not fits_another
    return isinstance(error, NameError | ImportError) or "unexpected keyword argument" in str(error.args[:1])


def _encoded(result: object) -> Reply:
    if isinstance(result, Response):
        return _encoded_response(result)
    if isinstance(result, bytes | bytearray | memoryview):
        return bytes(result), b"application/octet-stream"
    try:
        if isinstance(result, str):
            return result.encode(), b"text/plain; charset=utf-8"
        # The standard library writes NaN as the rest of Edge does; msgspec would write null.
        return json.dumps(_plain(result), ensure_ascii=False, separators=(",", ":")).encode(), b"application/json"
    except UnicodeEncodeError as error:
        raise BrokenContract("postprocess returned text that cannot be written as UTF-8", may_be_data=True) from error
    except (TypeError, ValueError, RecursionError) as error:
        cause = "it holds itself, or is nested too deeply" if isinstance(error, RecursionError) else error
        raise BrokenContract(f"postprocess returned a value that cannot be written as JSON: {cause}") from error


def _encoded_response(response: Response) -> Reply:
    body, kind = response.body, response.content_type
    if not isinstance(body, bytes | bytearray | memoryview | str):
        raise BrokenContract(f"postprocess returned a Response of {type(body).__name__}; expected bytes or str")
    if isinstance(body, str) and isinstance(kind, str) and kind.startswith("text/") and "charset=" not in kind.lower():
        kind += "; charset=utf-8"
    if not (isinstance(kind, str) and kind.isascii() and is_content_type(kind.encode())):
        message = f"postprocess returned the content type {quoted(response.content_type)}; expected one like audio/wav"
        raise BrokenContract(message, may_be_data=True)
    return _encoded(body)[0], kind.encode()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.dtype.hasobject else value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
