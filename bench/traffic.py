"""What a shadow and a split cost the small MLP, against the same server with neither."""

import http.client
import json
from contextlib import closing
from pathlib import Path

from bench.figures import RUN_COLUMNS, Run, loss_verdict, run_cells, table, verdict_table, write_results
from bench.host import BenchError, describe_run, say
from bench.options import in_turn, new_parser, noting_failure, run_command
from bench.process import HOST, Running, serving
from bench.samples import load_model
from bench.servers.base import Deployment, Launch, Ports
from bench.servers.edge import Edge
from bench.workloads import WORKLOADS
from bench.wrk import Load

PLAIN, STUCK, WORKING = "One version", "A stuck shadow", "A working shadow"
#: Version 3 is stuck: it waits for a batch that its few copies never fill.
_STUCK_SETTINGS = {"batchSize": 1024, "maxBatchDelay": 3_600_000, "clientTimeoutInMills": 0}
_TRAFFIC = {PLAIN: {}, STUCK: {"shadow": "3"}, WORKING: {"shadow": "2"}, "Split 90/10": {"weights": {"1": 90, "2": 10}}}


class EdgeWithVersions(Edge):
    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        for deployment in deployments:
            for version, settings in (("2", {}), ("3", _STUCK_SETTINGS)):
                (place := folder / "models" / deployment.name / version).mkdir(parents=True)
                (place / "model.onnx").symlink_to(deployment.model.path)
                (place / "model-config.yaml").write_text(json.dumps(settings))
        return super().configure(folder, ports, deployments)


def set_traffic(running: Running, name: str, traffic: object) -> None:
    with closing(http.client.HTTPConnection(HOST, running.ports.http, timeout=60)) as connection:
        connection.request("PUT", f"/models/{name}/traffic", json.dumps(traffic))
        if (reply := connection.getresponse()).status != 200:
            raise BenchError(f"the traffic was not set: {reply.read()[:300]!r}")


def check_shadow(running: Running, label: str) -> None:
    if label in (STUCK, WORKING):
        shadow = json.loads(running.request("/status").content)["traffic"][0]["shadow"]
        is_as_named = shadow["open"] and not shadow["compared"] if label == STUCK else shadow["compared"]
        if not is_as_named or shadow["differing"]:
            raise BenchError(f"the shadow is not as it should be: {shadow}")


def main() -> list[str]:
    options = new_parser("bench.traffic", __doc__, rounds=21, seconds=2).parse_args()
    setup, failures, workload = describe_run("bench.traffic"), list[str](), WORKLOADS["small-64"]
    deployment = Deployment("small", load_model(workload.model), {"defaultVersion": "1"})
    runs: dict[str, list[Run]] = {label: [] for label in _TRAFFIC}
    with serving(EdgeWithVersions(flags=["--enable-model-api", "--load-model", "*"]), [deployment]) as running:
        load = Load(running, deployment, workload)
        set_traffic(running, deployment.name, _TRAFFIC[WORKING])
        load.warm_up()
        for round_index in range(options.rounds):
            for label in in_turn(list(runs), round_index):
                with noting_failure(failures, label):
                    set_traffic(running, deployment.name, _TRAFFIC[label])
                    run = load.measure(options.seconds)
                    check_shadow(running, label)
                    runs[label].append(run)
                    say(f"{label}, round {round_index + 1}: {run.rate:,.0f} a second")
    verdicts = [
        loss_verdict(
            label,
            [1 - run.rate / plain.rate for run, plain in zip(runs[label], runs[PLAIN], strict=True)],
            0.1 if label == STUCK else None,
        )
        for label in runs
        if label != PLAIN and not failures
    ]
    rows = [[label, *run_cells(each)] for label, each in runs.items() if each]
    sections = {"Targets": verdict_table(verdicts), workload.title: table(("", *RUN_COLUMNS), rows)}
    write_results(options.output / "traffic", sections, setup, failures, runs)
    return failures


if __name__ == "__main__":
    run_command(main)
