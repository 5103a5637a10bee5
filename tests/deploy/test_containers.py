"""Runs the commands and probes of the container recipes against a real server."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from edge.cli.flags import flags
from edge.core.settings import Settings
from edge.repository.sources.layout import examples_path
from tests.support.model_folders import write
from tests.support.server import Server

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
RESOURCES = {
    each["kind"]: each for path in DEPLOY.glob("kubernetes/*") for each in yaml.safe_load_all(path.read_text())
}
PODS = {
    "Deployment": RESOURCES["Deployment"]["spec"]["template"]["spec"],
    "KServe": RESOURCES["ServingRuntime"]["spec"],
}
DEFAULT_GRACE_S = 30
#: Less the two that would take a test off loopback and out of its folder.
IMAGE_VARIABLES = dict(re.findall(r"(EDGE_(?!HOST|STATE_DIR)\w+)=(\S+)", DOCKERFILE))


def flags_of(container):
    command, *arguments = container["args"]
    assert command == "serve"
    return dict(argument.split("=") for argument in arguments)


def probes_of(container):
    return {name: value["httpGet"] for name, value in container.items() if name.endswith("Probe")}


@pytest.mark.parametrize("pod", PODS.values(), ids=PODS)
def test_a_pod_passes_its_probes_and_serves_on_while_it_is_taken_out(pod, tmp_path):
    (container,) = pod["containers"]
    given = {flag: "0" if flag.endswith("-port") else value for flag, value in flags_of(container).items()}
    # The delay only has to outlast the test.
    given |= {"--model-repository": examples_path()}
    given |= {flag: 100 * float(given[flag]) for flag in ("--shutdown-delay-secs", "--exit-timeout-secs")}
    mounts, secrets = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}, {}
    for each in container.get("env", ()):
        assert "secret" in next(v for v in pod["volumes"] if v["name"] == mounts[str(Path(each["value"]).parent)])
        secrets[each["name"]] = str(write(tmp_path / "key", "key"))
    with Server(*(f"{flag}={value}" for flag, value in given.items()), env=IMAGE_VARIABLES | secrets) as server:
        probes = probes_of(container)
        assert {server.client.get(probe["path"]).status_code for probe in probes.values()} == {200}
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("shutting down")
        server.wait_until(lambda: server.client.get(probes["readinessProbe"]["path"]).status_code == 503)
        server.client.headers["authorization"] = "Bearer key"
        assert server.infer("half_plus_two", x=np.ones(1, np.float32)).status_code == 200


@pytest.mark.parametrize("pod", PODS.values(), ids=PODS)
def test_a_pod_names_the_ports_that_edge_opens_and_has_time_to_drain(pod):
    (container,) = pod["containers"]
    given = flags_of(container)
    opened = {
        name: int(given.get(f"--{name}-port", getattr(Settings(), f"{name}_port")))
        for name in ("http", "grpc", "metrics")
    }
    declared = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
    assert declared.items() <= opened.items()
    assert {declared.get(probe["port"], probe["port"]) for probe in probes_of(container).values()} == {opened["http"]}
    assert float(given["--exit-timeout-secs"]) < pod.get("terminationGracePeriodSeconds", DEFAULT_GRACE_S)


def test_the_image_sets_real_variables():
    names = set(re.findall(r"EDGE_\w+", DOCKERFILE))
    assert names and names <= {variable for flag in flags() for variable in flag.variables}


def test_the_image_asks_for_a_key_or_for_word_that_there_is_none():
    with Server(env=IMAGE_VARIABLES, wait=None) as server:
        assert server.process.wait(60) == 1
        assert "EDGE_API_KEY" in server.log and "EDGE_REQUIRE_API_KEY=false" in server.log


@pytest.mark.parametrize("pod", PODS.values(), ids=PODS)
def test_any_user_can_write_to_a_pods_state_folder(pod):
    (container,) = pod["containers"]
    state = Path(re.search(r"EDGE_STATE_DIR=(\S+)", DOCKERFILE)[1])
    (mount,) = (each for each in container["volumeMounts"] if state.is_relative_to(each["mountPath"]))
    assert {"name": mount["name"], "emptyDir": {}} in pod["volumes"]


def test_the_images_health_check_follows_readiness():
    _, *arguments = json.loads(re.search(r"HEALTHCHECK .*\\\n +CMD (.*)", DOCKERFILE)[1])
    with Server("--shutdown-delay-secs=500", "--exit-timeout-secs=600") as server:

        def check():
            environment = {"EDGE_HTTP_PORT": str(server.ports["http"])}
            result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
            return result.returncode, result.stderr

        assert check() == (0, b"")
        server.process.send_signal(signal.SIGTERM)
        server.wait_until(lambda: not server.is_ready())
        assert check() == (1, b"")
