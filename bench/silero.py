"""Serves Silero VAD to 50 audio streams at once while its worker is killed every second, and checks every answer.

    python -m bench.silero [--seconds 10]

The model comes from its makers' package, `silero-vad`. The audio is synthetic: voiced bursts between pauses, at 16 kHz
for four streams in five and 8 kHz for the rest. Half of the streams use HTTP, and half a gRPC stream each. Every one is
then run alone on ONNX Runtime, with its state carried by hand.
"""

import argparse
import json
import os
import queue
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2, service_pb2_grpc

from bench.host import BUILD, BenchError, run_python
from bench.process import HEADER_LENGTH, HOST, Running, serving
from bench.servers.base import Deployment, Launch, Ports
from bench.servers.edge import Edge

VERSION = "6.3"
STREAMS = 50
CONFIG = "state: {state: stateN}\nbatchAxis: {state: 1}\ndeviceType: cpu\nintraOpThreads: 1\n"
#: A probability in a batch may differ from the same one alone by this much, which is the probe's bound on the CPU.
TOLERANCE = 1e-4
_CLIP_S = 4
Audio = NDArray[np.float32]


class SileroEdge(Edge):
    def __init__(self, delay_ms: int) -> None:
        super().__init__()
        self._delay_ms = delay_ms

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        (model := folder / "models" / "vad").mkdir(parents=True)
        (model / "model.onnx").write_bytes(model_file())
        (model / "model-config.yaml").write_text(f"{CONFIG}maxBatchDelay: {self._delay_ms}\n")
        return super().configure(folder, ports, deployments)


def model_file() -> bytes:
    if not (wheel := BUILD / f"silero_vad-{VERSION}-py3-none-any.whl").exists():
        run_python("-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(BUILD), f"silero-vad=={VERSION}")
    return zipfile.ZipFile(wheel).read("silero_vad/data/silero_vad.onnx")


def rate_of(stream: int) -> int:
    return 8000 if stream % 5 == 4 else 16000


def chunks(stream: int) -> Iterator[Audio]:
    """Without end. Each is 32 ms, after the 4 ms before it, as the model's own wrapper gives them."""
    rate, random = rate_of(stream), np.random.default_rng(stream)
    times = np.arange(_CLIP_S * rate) / rate
    pitch_hz = random.uniform(90, 220) * (1 + 0.15 * np.sin(2 * np.pi * random.uniform(1, 3) * times))
    phase, clip = 2 * np.pi * np.cumsum(pitch_hz) / rate, np.zeros_like(times)
    formants_hz = [
        low + swing * np.sin(2 * np.pi * random.uniform(2, 5) * times) for low, swing in ((550, 250), (1500, 600))
    ]
    for harmonic in range(1, 16):
        clip += np.sin(harmonic * phase) * sum(np.exp(-(((harmonic * pitch_hz - hz) / 200) ** 2)) for hz in formants_hz)
    loudness = np.clip(3 * np.sin(np.pi * times + random.uniform(0, 6)), 0, 1)
    clip = (0.1 * clip * loudness + random.normal(0, 0.002, len(times))).astype(np.float32)
    size, context = rate * 32 // 1000, rate * 4 // 1000
    for start in count(0, size):
        yield clip.take(np.arange(start - context, start + size), mode="wrap")[None]


def _steps(stream: int, stop: threading.Event) -> Iterator[tuple[Audio, bool, bool]]:
    for number, chunk in enumerate(chunks(stream)):
        yield chunk, number == 0, (is_end := stop.is_set())
        if is_end:
            return


def over_http(ports: Ports, stream: int, stop: threading.Event) -> list[float]:
    answers, rate = [], {"name": "sr", "datatype": "INT64", "shape": [], "data": [rate_of(stream)]}
    with closing(HTTPConnection(HOST, ports.http, timeout=60)) as connection:
        for chunk, is_start, is_end in _steps(stream, stop):
            audio = {
                "name": "input",
                "datatype": "FP32",
                "shape": chunk.shape,
                "parameters": {"binary_data_size": chunk.nbytes},
            }
            step = {"sequence_id": stream + 1, "sequence_start": is_start, "sequence_end": is_end}
            head = json.dumps({"parameters": step, "inputs": [audio, rate]}).encode()
            connection.request("POST", "/v2/models/vad/infer", head + chunk.tobytes(), {HEADER_LENGTH: str(len(head))})
            if "error" in (reply := json.load(connection.getresponse())):
                raise BenchError(f"stream {stream}: {reply['error']}")
            answers.append(reply["outputs"][0]["data"][0])
    return answers


def over_grpc(ports: Ports, stream: int, stop: threading.Event) -> list[float]:
    answers, requests = [], queue.SimpleQueue[Any]()
    with grpc.insecure_channel(f"{HOST}:{ports.grpc}", [("grpc.enable_http_proxy", 0)]) as channel:
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests.get, None))
        for chunk, is_start, is_end in _steps(stream, stop):
            request = service_pb2.ModelInferRequest(model_name="vad")
            request.inputs.add(name="input", datatype="FP32", shape=chunk.shape)
            request.inputs.add(name="sr", datatype="INT64")
            request.raw_input_contents.extend([chunk.tobytes(), np.int64(rate_of(stream)).tobytes()])
            request.parameters["sequence_id"].int64_param = stream + 1
            request.parameters["sequence_start"].bool_param = is_start
            request.parameters["sequence_end"].bool_param = is_end
            requests.put(request)
            if (reply := next(replies)).error_message:
                raise BenchError(f"stream {stream}: {reply.error_message}")
            answers.append(float(np.frombuffer(reply.infer_response.raw_output_contents[0], np.float32)[0]))
        requests.put(None)
    return answers


def alone(session: Any, stream: int, steps: int, *, repeated_step: int = -1) -> NDArray[np.float64]:
    """With `repeated_step`, that one is applied twice, as a server that retried it wrongly would."""
    state, rate, answers = np.zeros((2, 1, 128), np.float32), np.array(rate_of(stream)), []
    for number, chunk in zip(range(steps), chunks(stream), strict=False):
        for _ in range(1 + (number == repeated_step)):
            probability, state = session.run(None, {"input": chunk, "state": state, "sr": rate})
        answers.append(probability.item())
    return np.array(answers)


def _status(running: Running) -> Any:
    return json.loads(running.request("/status").content)["models"][0]


def run(seconds: int, delay_ms: int, session: Any) -> bool:
    stop, kills = threading.Event(), 0
    with serving(SileroEdge(delay_ms), []) as running, ThreadPoolExecutor(STREAMS) as pool:
        clients = [pool.submit((over_http, over_grpc)[each % 2], running.ports, each, stop) for each in range(STREAMS)]
        try:
            while _status(running)["totals"]["successes"] < STREAMS and not any(each.done() for each in clients):
                time.sleep(0.05)
            began = time.monotonic()
            for second in range(1, seconds + 1):
                time.sleep(max(0.0, began + second - time.monotonic()))
                for pid in filter(None, (worker["pid"] for worker in _status(running)["workers"])):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                        kills += 1
        finally:
            stop.set()
        answers = [np.array(client.result()) for client in clients]
        model, elapsed_s = _status(running), time.monotonic() - began
    worst = max(np.abs(got - alone(session, stream, len(got))).max() for stream, got in enumerate(answers))
    spoiled = (
        alone(session, stream, len(got), repeated_step=len(got) // 2) - got for stream, got in enumerate(answers[:5])
    )
    totals, steps, every = model["totals"], sum(map(len, answers)), np.concatenate(answers)
    print(f"maxBatchDelay: {delay_ms}")
    print(f"  batching     up to {model['batch_size']} rows: {model['batching_reason']}")
    print(f"  kills        {kills} in {seconds} s; {sum(model['restarts'].values())} restarts")
    print(
        f"  steps        {steps} in {elapsed_s:.1f} s, {totals['failures']} failed; {(every > 0.5).mean():.0%} speech"
    )
    print(f"  runs         {totals['runs']} of {totals['rows']} rows: {totals['rows'] / totals['runs']:.1f} rows each")
    print(f"  difference   at most {worst:.1e} from a run alone (bound {TOLERANCE:g})")
    print(f"               one step applied twice would give {np.median([np.abs(each).max() for each in spoiled]):.1e}")
    return bool(worst <= TOLERANCE and totals["rows"] == steps > totals["runs"] and kills and not totals["failures"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.silero", description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=int, default=10, help="how long each of the two runs kills workers")
    seconds, options = parser.parse_args().seconds, onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(model_file(), options, providers=["CPUExecutionProvider"])
        # With no delay, which is the default, batches form only while the worker is busy.
        verdicts = [run(seconds, delay_ms, session) for delay_ms in (0, 10)]
    except BenchError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if all(verdicts) else "FAILED")


if __name__ == "__main__":
    main()
