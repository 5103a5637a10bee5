"""Puts a handler around a real ONNX Runtime session in the test's own process, and records the session's runs."""

import json

import onnxruntime

from edge.core.errors import BadRequest, ModelCrashed
from edge.core.inference import Batching
from edge.core.spec import ModelSettings, ModelSpec
from edge.core.tensors import Signature, Tensor, TensorSpec, pack_strings, unpack_strings
from edge.runtime import tasks as handlers
from edge.runtime.failures import classify
from tests.support import graphs
from tests.support.text_models import write_files

_DATATYPES = {number: name for name, number in graphs.ELEMENT_TYPES.items()}


def _specs(values):
    types = [(value.name, value.type.tensor_type) for value in values]
    return tuple(
        TensorSpec(name, _DATATYPES[kind.elem_type], tuple(axis.dim_value or -1 for axis in kind.shape.dim))
        for name, kind in types
    )


class RecordingModel:
    def __init__(self, graph, batch_size):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        self.signature = Signature(_specs(graph.graph.input), _specs(graph.graph.output))
        self.batching = Batching(batch_size, "the test says so")
        self.runs = []

    def run(self, inputs):
        self.runs.append(inputs)
        try:
            arrays = self._session.run(None, inputs)
        except Exception as error:
            raise classify(error) from error
        return {spec.name: array for spec, array in zip(self.signature.outputs, arrays, strict=True)}


class Handled:
    """`files` are written beside the model: text and bytes as they are, anything else as JSON."""

    def __init__(self, folder, graph, handler, files=None, *, run_rows=32, **settings):
        write_files(folder, files or {})
        graphs.save(graph, folder / "m.onnx")
        settings = ModelSettings(handler=handler, **settings)
        spec = ModelSpec(name="m", version="1", path=str(folder / "m.onnx"), folders=(str(folder),), settings=settings)
        self.model = model = RecordingModel(graph, run_rows)
        self.loaded, self.task, self.task_model = handlers.load(spec, model)
        self.runs = model.runs
        self.runs.clear()

    def post(self, *files):
        """For each file: the decoded JSON, the text, the bytes, or the error that its caller would get."""
        outputs, failures = self.loaded.answer([Tensor("data", "BYTES", (len(files),), pack_strings(files))])
        assert [output.shape for output in outputs] == [(len(files),)] * 2
        decoders = {b"application/json": json.loads, b"text/plain; charset=utf-8": bytes.decode}
        bodies, kinds = (unpack_strings(output.data) for output in outputs)
        replies = [decoders.get(kind, bytes)(body) for body, kind in zip(bodies, kinds, strict=True)]
        for failure in failures:
            replies[failure.row] = (BadRequest if failure.callers_fault else ModelCrashed)(failure.message)
        return replies

    def run_shapes(self):
        return [next(iter(inputs.values())).shape for inputs in self.runs]
