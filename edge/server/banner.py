"""What `edge serve` prints once its models have loaded: each one's state, and a request to try."""

import contextlib
import math
import os
import shlex

from edge.core.errors import LoadError
from edge.core.settings import Settings
from edge.core.tensors import ITEM_BYTES, Tensor
from edge.host.logs import printable
from edge.serving.deployment import Deployment
from edge.serving.engine import Engine
from edge.wire.client import encode_request


async def show_when_loaded(settings: Settings, engine: Engine, url: str) -> None:
    for deployment in list(engine.deployments()):
        if not deployment.on_demand:
            with contextlib.suppress(LoadError):
                await deployment.loaded(deployment.spec.settings.min_workers)
    if settings.log_format == "json":
        return
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    rows = [("MODEL", "VERSION", "DEVICE", "WORKERS", "BATCHING"), *map(_row, engine.deployments())]
    rows += [(name, "-", "-", "0", f"cannot load: {reason}") for name, reason in engine.unreadable.items()]
    widths = [max(len(row[column]) for row in rows) for column in range(4)] + [0]
    lines = ["", *("  ".join(map(str.ljust, row, widths)) for row in rows), "", f"Edge is serving at {url}"]
    curl = 'curl -H "Authorization: Bearer $EDGE_API_KEY"' if settings.api_key else "curl"
    tries = filter(None, (_request_to_try(engine.find(name), curl, url) for name in engine.names()))
    lines += ["", "Try:", "  " + next(tries, f"{curl} {url}/v2/health/ready"), ""]
    with contextlib.suppress(OSError):
        print("\n".join(map(printable, lines)), flush=True)


def _row(deployment: Deployment) -> tuple[str, ...]:
    spec, pool = deployment.spec, deployment.pool
    devices = ",".join(sorted({worker.row.device for worker in pool.workers} - {""})) or "-"
    if pool.load_error:
        verdict = f"cannot load: {pool.load_error}"
    elif deployment.facts is None:
        verdict = "decided when it loads, on its first request"
    else:
        batching = deployment.facts.batching
        verdict = f"up to {batching.size} rows: {batching.reason}" if batching.size else f"off: {batching.reason}"
    return spec.name, spec.version, devices, str(pool.loaded_workers), verdict


def _request_to_try(deployment: Deployment, curl: str, url: str) -> str:
    """A request that the model accepted while it loaded."""
    spec, facts = deployment.spec, deployment.facts
    if facts is None:
        return ""
    if spec.settings.handler:
        return f"{curl} -T YOUR_FILE {url}/predictions/{spec.name}"
    address = f"{url}/v2/models/{spec.name}/infer"
    for folder in spec.folders:
        if os.path.isfile(path := os.path.join(folder, "request.json")):
            return f"{curl} -d {shlex.quote('@' + path)} {address}"
    sample = next((each.report.sample for each in deployment.pool.workers if each.report and each.report.sample), ())
    datatypes = {tensor.name: tensor.datatype for tensor in facts.signature.inputs}
    if not sample:
        return ""
    if all(data is not None for _, _, data in sample):
        inputs = [Tensor(name, datatypes[name], shape, data or b"") for name, shape, data in sample]
        return f"{curl} -d {shlex.quote(encode_request(inputs, binary=False)[0].decode())} {address}"
    # Too many values to type: zeros, as binary tensors. Four zero bytes are an empty string.
    sizes = [math.prod(shape) * (ITEM_BYTES[datatypes[name]] or 4) for name, shape, _ in sample]
    inputs = [
        Tensor(name, datatypes[name], shape, bytes(size)) for (name, shape, _), size in zip(sample, sizes, strict=True)
    ]
    body, header_bytes = encode_request(inputs, binary=True)
    header = body[:header_bytes].replace(b'"binary_data_output":true', b'"binary_data_output":false').decode()
    return (
        f"(printf %s {shlex.quote(header)}; head -c {sum(sizes)} /dev/zero) | "
        f"{curl} -H 'Inference-Header-Content-Length: {len(header.encode())}' --data-binary @- {address}"
    )
