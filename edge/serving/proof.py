"""Whether a user's handler has ever worked: loading one runs none of its steps, so a typo in them passes."""

import asyncio
import base64
import re

from edge._native.batcher import Job
from edge.core.errors import HANDLER_MISTAKE, LoadError
from edge.core.inference import HTTP_PREDICTIONS, InferRequest
from edge.serving.engine import Engine
from edge.wire.predictions import decode_body

_SAMPLES = {
    "a sentence": b"The quick brown fox jumps over the lazy dog.",
    "a line of numbers": b"1,2,3,4",
    "a JSON array": b"[1, 2, 3, 4]",
    "a JSON object": b"{}",
    "a PNG image": base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAABAAAAAQCAIAAACQkWg2AAAAGElEQVR42mNsaGAgCTAxMIxqGNUwXDUAAEK9ASA21xMvAAAAAElFTkSuQmCC"
    ),
}
_SAMPLE_TIMEOUT_S = 10


async def try_samples(engine: Engine, name: str) -> None:
    """Posts made-up files to an unproved handler until one works, and raises LoadError if one shows a mistake in it.

    A handler may act on what it is sent, so a server never does this. Refusing made-up data is no mistake.
    """
    servable, failures = engine.find(name), set()
    for kind, data in _SAMPLES.items():
        if not servable.status().unproved_reason or servable.facts is None or not servable.spec.settings.handler:
            return
        inputs, _ = decode_body(data, "", servable.facts.signature, servable.spec.settings.handler)
        ended: asyncio.Future[Job] = asyncio.get_running_loop().create_future()
        job = engine.submit(InferRequest(name, "", inputs, method=HTTP_PREDICTIONS), ended.set_result)
        await asyncio.wait([ended], timeout=_SAMPLE_TIMEOUT_S)
        if not ended.done():
            return engine.cancel(job)
        if job.error:
            if HANDLER_MISTAKE in str(job.error):
                raise LoadError(f"a sample ({kind}) failed: {job.error}")
            failures.add(str(job.error))
    # Data of five kinds does not lack the same key, or have the same wrong type.
    is_uniform = servable.status().unproved_reason and len(failures) == 1
    if is_uniform and re.search("raised (Key|Type)Error", failure := failures.pop()):
        raise LoadError(f"every sample failed: {failure}")
