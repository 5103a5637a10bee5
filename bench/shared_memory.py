"""An image passed in a client's shared memory, against the same image as a binary body, on one server."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from bench.figures import RUN_COLUMNS, Run, Verdict, median_rate, run_cells, table, verdict_table, write_results
from bench.host import describe_run, say
from bench.options import in_turn, new_parser, noting_failure, run_command
from bench.process import Running, serving
from bench.samples import Body, Sample, check_reply, load_model
from bench.servers.base import Deployment
from bench.servers.edge import Edge
from bench.workloads import WORKLOADS
from bench.wrk import Load

GOAL = 1.5
BODY, INPUT, BOTH = "Binary body", "Input in shared memory", "Input and output in shared memory"


@contextmanager
def registered(running: Running, content: bytes) -> Iterator[Path]:
    """A region with the name of its object."""
    path = Path("/dev/shm", f"edge-bench-{uuid.uuid4().hex}")
    try:
        path.write_bytes(content)
        body = Body(msgspec.json.encode({"key": path.name, "byte_size": len(content)}))
        running.request(f"/v2/systemsharedmemory/region/{path.name}/register", body)
        yield path
    finally:
        path.unlink(missing_ok=True)


def shared_request(sample: Sample, source: Path, target: Path | None) -> Body:
    def place(region: Path, raw: bytes) -> dict[str, object]:
        return {"shared_memory_region": region.name, "shared_memory_byte_size": len(raw)}

    (image,), output = sample.inputs, sample.output
    inputs = [
        {"name": image.name, "datatype": image.datatype, "shape": image.shape, "parameters": place(source, image.raw)}
    ]
    outputs = [{"name": output.name, "parameters": place(target, output.raw) if target else {"binary_data": True}}]
    return Body(msgspec.json.encode({"inputs": inputs, "outputs": outputs}))


def main() -> list[str]:
    options = new_parser("bench.shared_memory", __doc__, rounds=5, seconds=3).parse_args()
    setup, failures, workload = describe_run("bench.shared_memory"), list[str](), WORKLOADS["image-binary"]
    deployment = Deployment("image", load_model(workload.model))
    sample, path = deployment.model.samples[0], Edge().infer_path(deployment.name)
    with (
        serving(Edge(flags=["--allow-client-shm"]), [deployment]) as running,
        registered(running, sample.inputs[0].raw) as source,
        registered(running, bytes(len(sample.output.raw))) as target,
    ):
        one, both = shared_request(sample, source, None), shared_request(sample, source, target)
        check_reply(sample, running.request(path, one))
        described = running.request(path, both).content
        check_reply(sample, Body(described + target.read_bytes(), len(described)))
        bodies = {BODY: None, INPUT: one, BOTH: both}
        loads = {label: Load(running, deployment, workload, body) for label, body in bodies.items()}
        runs: dict[str, list[Run]] = {label: [] for label in loads}
        for load in loads.values():
            load.warm_up()
        for round_index in range(options.rounds):
            for label in in_turn(list(loads), round_index):
                with noting_failure(failures, label):
                    runs[label].append(loads[label].measure(options.seconds))
                    say(f"{label}, round {round_index + 1}: {runs[label][-1].rate:,.0f} a second")
    ratios = {label: median_rate(runs[label]) / median_rate(runs[BODY]) for label in (INPUT, BOTH) if not failures}
    verdicts = [Verdict(label, f"{GOAL}x the body", f"{ratio:.2f}x", ratio >= GOAL) for label, ratio in ratios.items()]
    rows = [[label, *run_cells(each)] for label, each in runs.items() if each]
    sections = {"Targets": verdict_table(verdicts), "An image, 8 connections": table(("", *RUN_COLUMNS), rows)}
    write_results(options.output / "shared_memory", sections, setup, failures, runs)
    return failures


if __name__ == "__main__":
    run_command(main)
