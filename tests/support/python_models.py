"""Writes Triton Python models. They use nothing of Edge's, so Triton can serve the same folders."""

import textwrap

import numpy as np
from tritonclient.grpc import service_pb2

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

def failure(message, code):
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


_DESCRIBE = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "words", "data_type": "TYPE_STRING", "dims": [-1], "optional": True})
    config.add_output({"name": "text", "data_type": "TYPE_STRING", "dims": [-1]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config

def initialize(self, args):
    import sibling
    from . import relative
    self.args, self.runs = args, 0
    self.files = [sibling.VALUE, relative.VALUE, open(os.path.join(pb_utils.get_model_dir(), "data.txt")).read()]
    pb_utils.Logger.log_warn("described")

def execute(self, requests):
    self.runs += 1
    return [self.describe(each) for each in requests]

def describe(self, request):
    words, x = given(request, "words"), pb_utils.get_input_tensor_by_name(request, "x")
    facts = {
        "args": self.args, "files": self.files, "runs": self.runs, "id": request.request_id(),
        "sequence": [request.correlation_id(), request.flags()], "timeout": request.timeout(),
        "parameters": json.loads(request.parameters()), "outputs": list(request.requested_output_names()),
        "words": None if words is None else list(map(repr, words.flat)), "shape": list(x.shape()),
    }
    y = pb_utils.Tensor.from_dlpack("y", x.to_dlpack())
    outputs = [pb_utils.Tensor("text", np.array([[json.dumps(facts)]], object))]
    return pb_utils.InferenceResponse(outputs + ([] if words is not None else [y]))

def finalize(self):
    pb_utils.Logger.log_info("finalized")
"""
_DESCRIBE_CONFIG = """
max_batch_size: 4
parameters { key: "greeting" value { string_value: " hello " } }
model_warmup { name: "w" batch_size: 1 count: 3
  inputs { key: "x" value { data_type: TYPE_INT32 dims: 2 zero_data: true } } }
"""
# The first value says what to do. An answer is the size of its batch, and then the request's values.
_BATCHED = """
def execute(self, requests):
    return [self.one(given(each)[0], len(requests)) for each in requests]

def one(self, x, count):
    if x[0] == -1:
        raise ValueError("minus one")
    if x[0] == -2:
        os.abort()
    if x[0] == -3:
        time.sleep(600)
    if x[0] == -4:
        names = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED".split()
        return failure("refused", getattr(pb_utils.TritonError, names[x[1]]))
    if x[0] == -6:
        raise SystemExit(6)
    return "nonsense" if x[0] == -5 else answer([np.concatenate([[count], x])])
"""
_BATCHED_CONFIG = """
max_batch_size: 3
input { name: "x" data_type: TYPE_INT32 dims: -1 allow_ragged_batch: true }
dynamic_batching { max_queue_delay_microseconds: 30000000 preferred_batch_size: 3 }
"""
# The parameter `route` names the models to pass through. With `meet`, it first waits for its twin to be at work too.
_RELAY = """
async def execute(self, requests):
    (request,) = requests
    options = json.loads(request.parameters())
    if meet := options.get("meet"):
        open(os.path.join(meet, str(os.getpid())), "w").close()
        while len(os.listdir(meet)) < 2:
            time.sleep(0.005)
    while options.get("stay") and not request.is_cancelled():
        pb_utils.Logger.log_info("staying")
        time.sleep(0.05)
    model, _, rest = options.get("route", "").partition(" ")
    if options.get("later"):
        threading.Timer(0.05, request.get_response_sender().send, (answer(given(request)), FINAL)).start()
        return None
    if options.get("forget"):
        return None
    if not model:
        return [answer(given(request) + 1)]
    if options.get("streamed"):
        responses = list(call(model, given(request)).exec(decoupled=True))
        responses = responses[:-1] if options["streamed"] == "but the last" else responses
    elif options.get("fan"):
        responses = await asyncio.gather(*(call(model, [[each]]).async_exec() for each in given(request)))
    else:
        responses = [call(model, given(request), parameters={"route": rest}).exec()]
    if responses[0].has_error():
        return [pb_utils.InferenceResponse([], responses[0].error())]
    arrays = [pb_utils.get_output_tensor_by_name(each, "y").as_numpy().ravel() for each in responses]
    return [answer(np.concatenate(arrays))]
"""
# x is the count of responses, their length, and how to end.
COUNT = """
def execute(self, requests):
    for request in sorted(requests, key=lambda each: -given(each).flat[2]):
        if given(request).flat[2] == 6:
            request.get_response_sender().send(answer([0]))
            raise ValueError("after a response")
        arguments = (request.get_response_sender(), *given(request).flat)
        threading.Thread(target=self.count, args=arguments, daemon=True).start()

def count(self, sender, count, length, ending):
    for index in range(count):
        sender.send(answer(np.full(length, index)), FINAL * (ending == 1 and index == count - 1))
        if length > 9:
            pb_utils.Logger.log_info(f"sent {index} of {count}.")
    if ending == 2:
        sender.send(failure("midway", pb_utils.TritonError.INVALID_ARG))
    if ending == 3:
        os.abort()
    while ending == 4 and not sender.is_cancelled():
        time.sleep(0.01)
    if ending not in (1, 5):
        sender.send(flags=FINAL)
        pb_utils.Logger.log_info(f"ended {count} by {ending}.")
"""
FLAG_ALONE, FLAG_ON_LAST, ERROR_THEN_FLAG, CRASH, UNTIL_CANCELLED, NO_FLAG, RAISE = range(7)


def write_test_repository(folder):
    files = {"1/sibling.py": "VALUE = 1", "1/relative.py": "VALUE = 2", "1/data.txt": "three"}
    write_python_model(folder, "describe", _DESCRIBE, X + Y + _DESCRIBE_CONFIG, files)
    write_python_model(folder, "batched", _BATCHED, Y + _BATCHED_CONFIG, {"model-config.yaml": "responseTimeout: 1"})
    write_python_model(folder, "ping", _RELAY)
    write_python_model(folder, "pong", _RELAY)
    write_python_model(folder, "count", COUNT, X + Y + DECOUPLED)
    pairs = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 30000000 }"
    write_python_model(folder, "count_pairs", COUNT, X + Y + DECOUPLED + pairs)


def infer(server, model, x, /, outputs=None, **parameters):
    inputs = [{"name": "x", "datatype": "INT32", "shape": list(np.shape(x)), "data": x}]
    body = {"inputs": inputs, "parameters": parameters, "outputs": outputs and [{"name": name} for name in outputs]}
    return server.client.post(f"/v2/models/{model}/infer", json={key: value for key, value in body.items() if value})


def message(model, x, id="", **parameters):
    """A gRPC request."""
    x, kinds = np.asarray(x, np.int32), {bool: "bool_param", int: "int64_param", str: "string_param"}
    return service_pb2.ModelInferRequest(
        model_name=model,
        id=id,
        inputs=[{"name": "x", "datatype": "INT32", "shape": x.shape}],
        raw_input_contents=[x.tobytes()],
        parameters={name: {kinds[type(value)]: value} for name, value in parameters.items()},
    )
