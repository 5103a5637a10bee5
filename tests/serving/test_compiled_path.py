import asyncio
import sys
from pathlib import Path

import uvloop

from edge.core.inference import InferRequest, RequestedOutput
from edge.core.settings import Settings
from edge.core.spec import ModelSpec
from edge.core.tensors import Tensor
from edge.server.lifecycle import create_engine
from tests.support import graphs


def test_a_small_request_makes_no_interpreted_call_between_submit_and_its_worker(tmp_path):
    spec = ModelSpec(name="m", version="1", path=str(graphs.save(graphs.affine(), tmp_path / "m/model.onnx")))
    files = set()

    async def infer():
        engine = create_engine(Settings(state_dir=str(tmp_path / "state")))
        await engine.deploy("m", [spec])
        _, facts = await engine.describe("m")
        inputs = [Tensor(facts.signature.inputs[0].name, "FP32", (1, 4), bytes(16))]
        request = InferRequest("m", "", inputs, outputs=[RequestedOutput(facts.signature.outputs[0].name)])
        ended = asyncio.get_running_loop().create_future()
        sys.setprofile(lambda frame, event, _: event == "call" and files.add(Path(frame.f_code.co_filename).name))
        try:
            engine.submit(request, ended.set_result)
            return await ended
        finally:
            sys.setprofile(None)
            await engine.close(deadline=0)

    assert uvloop.run(infer()).outputs
    assert not files & {"router.py", "deployment.py", "validate.py", "dispatch.py", "outcomes.py"}
