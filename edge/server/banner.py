"""What `edge serve` prints once its models have loaded: each one's state, and a request to try."""

import contextlib
import math
import shlex

from edge.catalog.catalog import Catalog
from edge.core.errors import LoadError
from edge.core.settings import Settings
from edge.core.spec import ModelSpec
from edge.core.tensors import ITEM_BYTES, Tensor
from edge.core.texts import CLASSIFIER, EMBEDDER, RERANKER
from edge.host.logs import printable
from edge.repository.folders import find_file
from edge.serving.engine import Engine
from edge.serving.servable import ModelSnapshot
from edge.wire.client import as_whole_sequence, encode_envelope

_TEXT_REQUESTS = {
    EMBEDDER: ("/v1/embeddings", '{"input": "The pump vibrates."}'),
    RERANKER: ("/rerank", '{"query": "Why does it shake?", "texts": ["Lunch is at noon.", "A bearing is worn."]}'),
    CLASSIFIER: ("/predict", '{"inputs": "It runs well."}'),
}


async def show_when_loaded(settings: Settings, engine: Engine, catalog: Catalog, url: str) -> None:
    await catalog.started()
    for servable in engine.servables():
        if workers := servable.spec.settings.min_workers:
            with contextlib.suppress(LoadError):
                await servable.loaded(workers)
    if settings.log_format == "json":
        return
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    models = [each.status() for each in engine.servables()]
    rows = [("MODEL", "VERSION", "DEVICE", "WORKERS", "BATCHING"), *map(_row, models)]
    rows += [(name, "-", "-", "0", f"cannot load: {reason}") for name, reason in engine.unreadable.items()]
    failed = (update for update in catalog.updates() if update.state == "failed")
    rows += [(update.name, "-", "-", "0", f"its update cannot load: {update.reason}") for update in failed]
    widths = [max(len(row[column]) for row in rows) for column in range(4)] + [0]
    lines = ["", *("  ".join(map(str.ljust, row, widths)) for row in rows), "", f"Edge is serving at {url}"]
    curl = 'curl -H "Authorization: Bearer $EDGE_API_KEY"' if settings.api_key else "curl"
    tries = filter(None, (_request_to_try(engine.find(name).status(), curl, url) for name in engine.names()))
    lines += ["", "Try:", "  " + next(tries, f"{curl} {url}/v2/health/ready"), ""]
    with contextlib.suppress(OSError):
        print("\n".join(map(printable, lines)), flush=True)


def _row(model: ModelSnapshot) -> tuple[str, ...]:
    if model.load_error:
        verdict = f"cannot load: {model.load_error}"
    elif model.facts is None:
        verdict = "decided when it loads, on its first request"
    else:
        batching = model.facts.batching
        verdict = f"up to {batching.size} rows: {batching.reason}" if batching.size else f"off: {batching.reason}"
    return model.spec.name, model.spec.version, model.devices or "-", str(model.loaded_workers), verdict


def _request_to_try(model: ModelSnapshot, curl: str, url: str) -> str:
    """A request that the model accepted while it loaded."""
    spec, facts = model.spec, model.facts
    if facts is None:
        return ""
    if facts.working_task in _TEXT_REQUESTS:
        route, body = _TEXT_REQUESTS[facts.working_task]
        return f"{curl} {shlex.quote(f'{url}{route}?model={spec.name}')} -d {shlex.quote(body)}"
    if spec.settings.handler:
        return f"{curl} -T YOUR_FILE {url}/predictions/{spec.name}"
    address = f"{url}/v2/models/{spec.name}/infer"
    if path := find_file("request.json", spec.folders):
        return f"{curl} -d {shlex.quote('@' + path)} {address}"
    sample = next((report.sample for report in model.reports if report.sample), ())
    datatypes = {tensor.name: tensor.datatype for tensor in facts.signature.inputs}
    if not sample:
        return ""
    if all(data is not None for _, _, data in sample):
        inputs = [Tensor(name, datatypes[name], shape, data or b"") for name, shape, data in sample]
        return f"{curl} -d {shlex.quote(_envelope(spec, inputs, binary=False).decode())} {address}"
    # Too many values to type: zeros, as binary tensors. Four zero bytes are an empty string.
    sizes = {name: math.prod(shape) * (ITEM_BYTES[datatypes[name]] or 4) for name, shape, _ in sample}
    inputs = [Tensor(name, datatypes[name], shape, bytes(sizes[name])) for name, shape, _ in sample]
    envelope = _envelope(spec, inputs, binary=True)
    header = envelope.replace(b'"binary_data_output":true', b'"binary_data_output":false').decode()
    return (
        f"(printf %s {shlex.quote(header)}; head -c {sum(sizes.values())} /dev/zero) | "
        f"{curl} -H 'Inference-Header-Content-Length: {len(header.encode())}' --data-binary @- {address}"
    )


def _envelope(spec: ModelSpec, inputs: list[Tensor], *, binary: bool) -> bytes:
    envelope = encode_envelope(inputs, binary=binary)
    return as_whole_sequence(envelope, spec.sequencing.id_for(1)) if spec.sequencing else envelope
