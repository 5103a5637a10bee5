"""The least of a front: starts a real worker process and talks to it."""

import json
import os
import socket
import subprocess
import sys

from msgspec.structs import replace

from edge._native.channel import CHANNEL_BYTES, Channel, create_bell
from edge._native.state_table import ROW_BYTES, Row
from edge.core.spec import ModelSettings, ModelSpec
from edge.core.tensors import ALIGNMENT_BYTES, Tensor, from_array, to_array
from edge.host.program import CHILD_ARGUMENT
from edge.ipc.messages import Done, Run, Start, decode_answer, decode_load_report, encode
from edge.ipc.parent import FRAME_LENGTH
from edge.ipc.slot import Slot, create_memory
from tests.support import graphs
from tests.support.forked import WORKER, ForkedEdge, can_fork_with


def start_message(path, *, facts=None, settings=None, snapshot=True, **spec_fields):
    spec = ModelSpec(
        name="model",
        version="1",
        path=str(path),
        folders=(str(path.parent),),
        settings=ModelSettings(**(settings or {})),
        **spec_fields,
    )
    folders = {"cache_dir": str(path.parent / "cache"), "snapshot_dir": str(path.parent / ".snapshot") * snapshot}
    return Start(
        spec, facts, device_id=0, threads=1, may_spin=False, has_siblings=spec.settings.min_workers > 1, **folders
    )


def load_here(model, folder, **options):
    """Loads a model as a worker does, but in this process."""
    return load_file(graphs.save(model, folder / "model.onnx"), **options)


def load_file(path, **options):
    from edge.runtime.lanes import Lane
    from edge.runtime.load.loading import load

    start = start_message(path, **options)
    return load(start, [Lane(Slot(), Slot(), start.max_output_bytes) for _ in range(2)])


def skip_row_analysis(monkeypatch):
    """Models that load in this process count as proved, which leaves the checks that stand behind the proof."""
    from edge.runtime.load import row_analysis

    analyse = row_analysis.analyse_rows
    monkeypatch.setattr(row_analysis, "analyse_rows", lambda *arguments: replace(analyse(*arguments), row_mixing=""))


def write_warmup(folder, inputs, expected=None, **more):
    def listed(arrays):
        datatypes = {"float32": "FP32", "int64": "INT64"}
        return [
            {"name": name, "datatype": datatypes[array.dtype.name], "shape": array.shape, "data": array.tolist()}
            for name, array in arrays.items()
        ]

    body = {"inputs": listed(inputs), **({"expected": listed(expected)} if expected else {}), **more}
    (folder / "warmup.json").write_text(json.dumps(body))


class Worker:
    def __init__(self, start, env=None, emulator=()):
        self._socket, theirs = socket.socketpair()
        self._reader = self._socket.makefile("rb")
        table = create_memory("table", ROW_BYTES)
        self.row = Row(table, 0)
        self._slots = [Slot() for _ in range(4)]
        self._lanes_in_use = []
        #: How each batch that was answered ran.
        self.paths = []
        self._channel_fds = [create_memory("channel", CHANNEL_BYTES), create_bell(), create_bell()]
        self.channel = Channel(*self._channel_fds, is_front=True)
        fds = [theirs.fileno(), table, *self._channel_fds, *(slot.fd for slot in self._slots)]
        arguments = [CHILD_ARGUMENT, "worker", *map(str, [os.getpid(), *fds[:2], 0, *fds[2:]])]
        if emulator or not can_fork_with(env):
            self.process = subprocess.Popen(
                [*emulator, sys.executable, "-m", "edge", *arguments], pass_fds=fds, env=env
            )
        else:
            self.process = ForkedEdge(arguments, dict(env or os.environ), pass_fds=fds, modules=WORKER)
        theirs.close()
        os.close(table)
        self._send(start)
        self.report = decode_load_report(self._receive())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for each in (self._reader, self._socket, *self._slots):
            each.close()
        for fd in self._channel_fds:
            os.close(fd)

    def hang_up(self):
        self._socket.shutdown(socket.SHUT_WR)

    def run(self, **arrays):
        """Arrays by name, or the `Failed` message. Text comes back as `bytes`."""
        self.submit(**arrays)
        return self.collect()

    def submit(self, **arrays):
        """A second batch may be submitted before the first is collected."""
        lane = 1 - self._lanes_in_use[0] if self._lanes_in_use else 0
        self._lanes_in_use.append(lane)
        placements, offset = [], 0
        for spec in self.report.facts.signature.inputs:
            if spec.name in arrays:
                tensor = from_array(spec.name, spec.datatype, arrays[spec.name])
                size = len(tensor.data)
                self._slots[2 * lane].writable(offset + size)[offset : offset + size] = tensor.data
                placements.append((spec.name, tensor.shape, offset, size))
                offset += size + -size % ALIGNMENT_BYTES
        if not self.channel.post(encode(run := Run(placements, lane))):
            self._send(run)

    def collect(self):
        report, slot = self._answer(), self._slots[2 * self._lanes_in_use.pop(0) + 1]
        if not isinstance(report, Done):
            return report
        self.paths.append(report.path)
        outputs = {}
        for spec, (name, shape, offset, size) in zip(self.report.facts.signature.outputs, report.outputs, strict=True):
            data = bytes(slot.readable(offset + size)[offset : offset + size])
            outputs[name] = to_array(Tensor(name, spec.datatype, shape, data))
        return outputs

    def _answer(self):
        self.channel.wait(self._socket.fileno())
        if message := self.channel.take():
            return decode_answer(message)
        self.channel.skip()
        return decode_answer(self._receive())

    def _send(self, message):
        data = encode(message)
        self._socket.sendall(FRAME_LENGTH.pack(len(data)) + data)

    def _receive(self):
        (size,) = FRAME_LENGTH.unpack(self._reader.read(FRAME_LENGTH.size))
        return self._reader.read(size)
