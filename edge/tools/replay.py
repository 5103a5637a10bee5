"""`edge replay`: sends captured calls again, a few at a time, and reports how the answers differ."""

import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from time import monotonic
from urllib.parse import quote

import msgspec
from msgspec import Struct
from rich.console import Console
from rich.progress import Progress

from edge.core.errors import EdgeError, StartupError, quoted
from edge.core.inference import REPLAY_HEADER
from edge.core.tensors import Tensor
from edge.payloads.messages import Call
from edge.payloads.records import NewerFormat, from_line
from edge.serving.traffic.compare import Difference, compare
from edge.tools.client import Client
from edge.tools.terminal import as_lines, plain, show, table
from edge.wire.client import decode_response, encode_request
from edge.wire.framing import HEADER_LENGTH

_EXAMPLES = 3
_PLAIN_PROGRESS_EVERY_S = 10.0
_BUSY_DELAYS_S = (0.1, 0.5, 2.0)


class Plan(Struct, frozen=True, kw_only=True):
    #: These three are empty to go by the capture.
    from_model: str
    model: str
    version: str
    tolerance: float
    ignore_top_class: bool
    max_differing_percent: float
    concurrency: int

    def destination(self, call: Call) -> tuple[str, str]:
        # As the caller asked: a call to the default version goes to today's default.
        model = self.model or call.model
        return model, self.version or (call.requested_version if model == call.model else "")


class Summary(Struct):
    """Of the calls that one model version answered, and that one model is now asked."""

    calls: int = 0
    #: Outside the tolerance or with another top class. Calls that now fail are not among them.
    differing: int = 0
    failed: int = 0
    changed_top_class: int = 0
    largest_error: float = 0.0
    examples: list[str] = []

    def add(self, call: Call, answer: "Future[Difference]", plan: Plan) -> None:
        self.calls += 1
        try:
            difference = answer.result()
        except _Refused as error:
            self.failed += 1
            problem = f"now fails with {error}"
        else:
            changed = difference.changed_top_class and not plan.ignore_top_class
            problem = difference.problem or ("its top class changed" if changed else "")
            self.differing += bool(problem)
            self.changed_top_class += changed
            self.largest_error = max(self.largest_error, difference.largest_error)
        if problem and len(self.examples) < _EXAMPLES:
            self.examples.append(f"{call.id}: {problem}")


def replay(path: Path, client: Client, plan: Plan) -> bool:
    """Prints a report, and says whether the answers hold. Raises StartupError if nothing could be compared."""
    summaries: defaultdict[str, Summary] = defaultdict(Summary)
    try:
        captures = _Captures(path, plan.from_model)
        with closing(_answers(captures, client, plan)) as answers:
            for call, answer in answers:
                title = f"{call.model}/{call.version} -> {'/'.join(filter(None, plan.destination(call)))}"
                summaries[title].add(call, answer, plan)
    except OSError as error:
        raise StartupError(f"{error.filename or path}: {error.strerror}") from None
    left_out = " and ".join(f"{count} {what}" for what, count in sorted(captures.left_out.items()) if count)
    if not summaries:
        to_model = f" to model {plan.from_model!r}" if plan.from_model else ""
        raise StartupError(f"{path} holds no answered call{to_model}{f', only {left_out}' if left_out else ''}")
    holds = True
    for title, summary in summaries.items():
        holds &= not summary.failed and 100 * summary.differing <= plan.max_differing_percent * summary.calls
        rows = {
            "calls": str(summary.calls),
            "differing": f"{summary.differing} ({summary.differing / summary.calls:.1%})",
            "changed top class": str(summary.changed_top_class),
            "largest error": f"{summary.largest_error:.3g}",
            "now failing": str(summary.failed),
        }
        show(plain(title, "bold"))
        print(as_lines(table(("", "")), rows.items()))
        for example in summary.examples:
            show("    ", plain(example))
    if left_out:
        show(f"Left out: {left_out}.")
    show(plain("The answers hold.", "green") if holds else plain("The answers differ.", "red"))
    return holds


class _Refused(Exception):
    """This request got an error."""


class _Captures:
    """Reads back the answered calls to one model, or to all, as they stood when the replay began."""

    def __init__(self, path: Path, model: str) -> None:
        self._model = model
        files = [path] if path.is_file() else sorted(path.rglob("*.jsonl"))
        # The sizes are fixed now, or replaying to a server that captures here would never end.
        self._sizes = {file: file.stat().st_size for file in files if file.is_file()}
        self.total_bytes = sum(self._sizes.values())
        self.read_bytes = 0
        #: What cannot be replayed, by its description.
        self.left_out: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Call]:
        """Raises OSError, and StartupError for a file of a newer format."""
        for file, size in self._sizes.items():
            try:
                for call in self._read(file, size):
                    if self._model in ("", call.model):
                        if kind := _why_left_out(call):
                            self.left_out[kind] += 1
                        else:
                            yield call
            except FileNotFoundError:
                continue  # Its server has since needed the room.
            except NewerFormat as error:
                raise StartupError(f"{file} {error}") from None

    def _read(self, file: Path, left_bytes: int) -> Iterator[Call]:
        with file.open("rb") as lines:
            while line := lines.readline(left_bytes):
                left_bytes -= len(line)
                self.read_bytes += len(line)
                try:
                    call = from_line(line)
                except ValueError:
                    # A last line with no end was torn by a crash, or is still being written.
                    self.left_out["damaged lines"] += line.endswith(b"\n") and not line.isspace()
                else:
                    yield call


def _why_left_out(call: Call) -> str:
    if call.status != "OK":
        return "calls that had failed"
    # Its answer came of earlier steps that a capture may lack, and its id may be that of a sequence that is open now.
    if call.sequence:
        return "steps of sequences"
    return "" if call.outputs else "calls with no recorded outputs"


def _answers(captures: _Captures, client: Client, plan: Plan) -> Generator[tuple[Call, Future[Difference]], None, None]:
    """Each call with its answer to come, in order. Only a few are sent ahead of the one that is given."""
    pending: deque[tuple[Call, Future[Difference]]] = deque()
    threads = ThreadPoolExecutor(plan.concurrency)
    try:
        for call in _with_progress(captures):
            pending.append((call, threads.submit(_ask, client, plan, call)))
            if len(pending) >= 2 * plan.concurrency:
                yield pending.popleft()
        yield from pending
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _with_progress(captures: _Captures) -> Iterator[Call]:
    is_terminal, shown = sys.stderr.isatty(), monotonic()
    with Progress(console=Console(stderr=True), transient=True, disable=not is_terminal) as progress:
        task = progress.add_task("Replaying", total=captures.total_bytes)
        for count, call in enumerate(captures):
            progress.update(task, completed=captures.read_bytes)
            if not is_terminal and monotonic() - shown >= _PLAIN_PROGRESS_EVERY_S:
                shown = monotonic()
                print(f"{count} calls replayed, {captures.read_bytes / captures.total_bytes:.0%}", file=sys.stderr)
            yield call


def _ask(client: Client, plan: Plan, call: Call) -> Difference:
    """All that was recorded is compared, but only what the caller asked for has to be answered."""
    send = partial(_infer, client, *plan.destination(call), call)
    asked = [output.name for output in call.requested_outputs]
    if not asked or any(output.name not in asked for output in call.outputs):
        try:
            return compare(call.outputs, send(), plan.tolerance)
        except _Refused:
            if not asked:
                raise
    return compare([output for output in call.outputs if output.name in asked], send(asked), plan.tolerance)


def _infer(client: Client, model: str, version: str, call: Call, outputs: Sequence[str] = ()) -> list[Tensor]:
    """With no `outputs`, it asks for all."""
    path = f"/v2/models/{quote(model, safe='')}"
    path += f"/versions/{quote(version, safe='')}/infer" if version else "/infer"
    body, header_length = encode_request(
        call.inputs, binary=True, id=call.request_id, outputs=outputs, parameters=call.parameters
    )
    headers = {REPLAY_HEADER.decode(): quote(call.id, safe="")}
    if header_length is not None:
        headers[HEADER_LENGTH] = str(header_length)
    reply = client.call("POST", path, body, headers)
    for delay_s in _BUSY_DELAYS_S:
        if reply.status != 503:
            break
        time.sleep(delay_s)
        reply = client.call("POST", path, body, headers)
    if reply.status != 200:
        raise _Refused(f"{reply.status}: {_message(reply.body)}")
    try:
        return decode_response(reply.body, reply.headers.get(HEADER_LENGTH))
    except EdgeError as error:
        raise _Refused(f"the reply cannot be read: {error}") from None


def _message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"])[:300]
    except (ValueError, TypeError, KeyError, RecursionError):
        return quoted(content.decode(errors="replace"))
