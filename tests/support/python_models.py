"""Writes Triton Python models. They use nothing of Edge's, so Triton can serve the same folders."""

import textwrap

_PRELUDE = """\
import asyncio, json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

def given(request, name="x"):
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()

def answer(value, name="y", dtype=np.int32):
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, np.array(value, dtype))])

def text(value):
    return answer([json.dumps(value)], "text", object)

def failure(message, code=pb_utils.TritonError.INTERNAL):
    return pb_utils.InferenceResponse([], pb_utils.TritonError(message, code))

def call(model, value, outputs=("y",), **options):
    inputs = [pb_utils.Tensor("x", np.array(value, np.int32))]
    return pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=list(outputs), **options)

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

class TritonPythonModel:
"""
X = 'input { name: "x" data_type: TYPE_INT32 dims: -1 }\n'
Y = 'output { name: "y" data_type: TYPE_INT32 dims: -1 }\n'
TEXT = 'output { name: "text" data_type: TYPE_STRING dims: -1 }\n'
DECOUPLED = "model_transaction_policy { decoupled: true }\n"


def write_python_model(repository, name, methods, config=X + Y, files=None):
    """`methods` is the body of the class. With a `config` of None there is no config.pbtxt."""
    folder = repository / name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "1" / "model.py").write_text(_PRELUDE + textwrap.indent(textwrap.dedent(methods), "    "))
    if config is not None:
        (folder / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    for path, content in (files or {}).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(content)
    return folder
