import ssl

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.certificates import make_certificate
from tests.support.control import put_model, scale_of
from tests.support.scrape import metric
from tests.support.server import Server, tensor

FLAGS = ("--enable-model-api", "--load-model", "m", "--torchserve")
INFER = {"inputs": [tensor("x", np.ones((1, 4), np.float32))]}
USES = [
    ("POST", "/v2/models/m/infer", INFER),
    ("POST", "/v2/models/m/versions/1/infer", INFER),
    ("POST", "//v2/models/m//infer/", INFER),
    ("POST", "/predictions/m", [1, 1, 1, 1]),
    ("POST", "/v2/repository/index", {}),
    *[("GET", path, None) for path in ("/v2", "/v2/models/m", "/v2/models/m/config", "/v2/models/stats")],
    *[("GET", path, None) for path in ("/models", "/models/m", "/models/m/traffic", "/status")],
]
# Each with its status once it is let through. None of them changes what is served.
CHANGES = [
    ("POST", "/v2/repository/models/m/load", 200),
    ("POST", "/v2/repository/models/absent/unload", 200),
    ("POST", "/models?url=absent.mar", 404),
    ("PUT", "/models/m", 202),
    ("PUT", "/models/m/1", 202),
    ("PUT", "/models/m/1/set-default", 200),
    ("PUT", "/models/m/traffic", 400),
    ("DELETE", "/models/m/traffic", 200),
    ("DELETE", "/models/absent", 404),
    ("DELETE", "/models/m/9", 404),
]
OPEN = ["/ping", "/v2/health/live", "/v2/health/ready", "/v2/models/m/ready", "/metrics"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    put_model(store / "m", 2)
    return store


@pytest.fixture(scope="module", params=["flags", "environment-no-express", "files-tls"])
def server(request, store, tmp_path_factory):
    folder, flags, options = tmp_path_factory.mktemp("secrets"), [], {}
    if request.param == "flags":
        flags = ["--api-key", "user-key", "--admin-key", "admin-key"]
    elif request.param == "environment-no-express":
        flags, options["env"] = ["--no-express"], {"EDGE_API_KEY": "user-key", "EDGE_ADMIN_KEY": "admin-key"}
    else:
        (folder / "api").write_text("user-key\n")
        (folder / "admin").write_text("admin-key\r\n")
        certificate, key = make_certificate(folder)
        flags = ["--api-key-file", folder / "api", "--admin-key-file", folder / "admin"]
        flags += ["--tls-cert", certificate, "--tls-key", key]
        options["verify"] = ssl.create_default_context(cafile=certificate)
    with Server(store, *FLAGS, *flags, **options) as server:
        server.certificate = certificate.read_bytes() if "verify" in options else None
        yield server
        assert "user-key" not in server.log
        assert "admin-key" not in server.log


@pytest.fixture(scope="module")
def keyless(store):
    with Server(store, *FLAGS, "--allowed-host", "Proxy.test") as server:
        yield server


@pytest.fixture
def stub(server):
    options = [("grpc.enable_http_proxy", 0)]
    if server.certificate:
        channel = grpc.secure_channel(server.grpc_address, grpc.ssl_channel_credentials(server.certificate), options)
    else:
        channel = grpc.insecure_channel(server.grpc_address, options)
    with channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def status(server, method, path, headers=None, body=None, port="http"):
    url = f"{server.url.rpartition(':')[0]}:{server.ports[port]}{path}"
    return server.client.request(method, url, headers=headers, json=body).status_code


def code(call, request, key=None):
    try:
        call(request, metadata=list(bearer(key).items()) if key else None, timeout=60)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_inference_and_metadata_need_either_key(server):
    wrong = [None, bearer("user-ke"), bearer("user-keyy"), {"authorization": "Basic user-key"}]
    for method, path, body in USES:
        assert [status(server, method, path, headers, body) for headers in wrong] == [401] * len(wrong), path
        assert [status(server, method, path, bearer(key), body) for key in ("user-key", "admin-key")] == [200] * 2, path
    assert server.client.get("/v2").headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("port", ["http", "torchserve-management"])
def test_changes_need_the_admin_key(server, port):
    for method, path, passed in CHANGES:
        keys = [None, bearer("user-key"), bearer("admin-key")]
        assert [status(server, method, path, key, port=port) for key in keys] == [401, 401, passed], path


def test_health_and_metrics_are_open(server):
    assert [status(server, "GET", path) for path in OPEN] == [200] * len(OPEN)
    assert [status(server, "GET", "/metrics", port=port) for port in ("metrics", "torchserve-metrics")] == [200] * 2


def test_each_extra_port_serves_only_its_own_routes(server):
    predict = ("POST", "/predictions/m")
    assert status(server, *predict, None, [1] * 4, "torchserve-inference") == 401
    assert status(server, *predict, bearer("user-key"), [1] * 4, "torchserve-inference") == 200
    for port in ("torchserve-inference", "torchserve-metrics", "metrics"):
        assert {status(server, method, path, bearer("admin-key"), port=port) for method, path, _ in CHANGES} == {404}
    for port in ("torchserve-management", "torchserve-metrics", "metrics"):
        assert status(server, *predict, bearer("admin-key"), [1] * 4, port) == 404


def test_grpc_has_the_same_rules(stub):
    infer = service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[bytes(16)])
    infer.inputs.add(name="x", datatype="FP32", shape=[1, 4])
    uses = [
        (stub.ModelInfer, infer),
        (lambda request, **options: list(stub.ModelStreamInfer(iter([request]), **options)), infer),
        (stub.ServerMetadata, service_pb2.ServerMetadataRequest()),
        (stub.ModelMetadata, service_pb2.ModelMetadataRequest(name="m")),
        (stub.ModelConfig, service_pb2.ModelConfigRequest(name="m")),
        (stub.ModelStatistics, service_pb2.ModelStatisticsRequest(name="m")),
        (stub.RepositoryIndex, service_pb2.RepositoryIndexRequest()),
    ]
    changes = [
        (stub.RepositoryModelLoad, service_pb2.RepositoryModelLoadRequest(model_name="m")),
        (stub.RepositoryModelUnload, service_pb2.RepositoryModelUnloadRequest(model_name="absent")),
    ]
    keys, refused = (None, "wrong", "user-key", "admin-key"), "UNAUTHENTICATED"
    for use in uses:
        assert [code(*use, key) for key in keys] == [refused, refused, "OK", "OK"]
    for change in changes:
        assert [code(*change, key) for key in keys] == [refused, refused, refused, "OK"]
    assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
    assert stub.ModelReady(service_pb2.ModelReadyRequest(name="m")).ready


@pytest.mark.parametrize("server", ["files-tls"], indirect=True)
def test_with_tls_no_port_answers_in_the_clear(server):
    for name, port in server.ports.items():
        if name != "grpc":
            with pytest.raises(httpx.TransportError):
                server.client.get(f"http://127.0.0.1:{port}/ping")
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        live = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive
        assert code(live, service_pb2.ServerLiveRequest()) == "UNAVAILABLE"


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"host": "rebound.example", "origin": "http://rebound.example", "sec-fetch-site": "same-origin"},
        {"host": "127.0.0.1.rebound.example"},
        {"host": "[broken"},
    ],
    ids=str,
)
def test_a_web_page_cannot_change_a_server_that_has_no_admin_key(keyless, headers):
    for port in ("http", "torchserve-management"):
        assert {status(keyless, method, path, headers, port=port) for method, path, _ in CHANGES} == {403}


@pytest.mark.parametrize("host", ["page.test", "page.test:8000", "localhost.page.test", "127.0.0.1.page.test", "[x"])
def test_a_keyless_loopback_server_answers_to_no_other_name(keyless, host):
    for method, path, body in [*USES, *(("GET", path, None) for path in (*OPEN, "/"))]:
        # On a connection that has passed the check.
        assert {status(keyless, method, path, None, body) for _ in range(4)} == {200}
        reply = keyless.client.request(method, path, json=body, headers={"host": host})
        assert reply.status_code == 403 and "--allowed-host" in reply.text, path
    assert status(keyless, "GET", "/metrics", {"host": host}, port="metrics") == 403
    assert metric(keyless, "edge_denied_requests_total", reason="host") > 0


def test_it_answers_to_allowed_names_and_those_that_no_page_can_own(keyless):
    for host in ("proxy.test", "PROXY.test.:443", "LocalHost:1", "app.localhost", "[::1]:8000", "192.0.2.1:80"):
        assert status(keyless, *USES[0][:2], {"host": host}, INFER) == 200, host
    assert status(keyless, *CHANGES[0][:2], {"host": "proxy.test"}) == 403


def test_with_an_api_key_any_name_will_do(server):
    assert status(server, "GET", "/v2", {"host": "page.test"} | bearer("user-key")) == 200


def test_the_admin_key_passes_the_host_check_for_its_own_call_only(store):
    with Server(store, "--admin-key", "admin-key", "--no-express") as server:
        sent = [{"host": "page.test"} | key for key in (bearer("admin-key"), {})]
        assert [status(server, *USES[0][:2], headers, INFER) for headers in sent] == [200, 403]


def test_without_the_key_the_open_routes_give_only_the_state(tmp_path):
    put_model(tmp_path / "m", 2)
    (tmp_path / "m" / "model-config.yaml").write_text("private: 1")
    states = {
        "/v2/health/ready": (503, {"ready": False}),
        "/v2/models/m/ready": (503, {"ready": False, "name": "m"}),
        "/ping": (500, {"status": "Unhealthy", "message": "unhealthy"}),
    }
    with Server(tmp_path, "--api-key", "key", wait="loaded") as server:
        for path, state in states.items():
            for reply in (server.client.get(path), server.client.get(path, headers=bearer("wrong"))):
                assert (reply.status_code, reply.json()) == state
            assert "private" in server.client.get(path, headers=bearer("key")).text
        assert "private" not in server.client.get("/metrics").text


def test_local_callers_and_the_servers_own_page_can(keyless):
    own_page = {"origin": keyless.url, "sec-fetch-site": "same-origin"}
    for headers in (None, own_page, {"host": "localhost:8000"}, {"host": "[::1]:8000"}):
        assert [status(keyless, *change[:2], headers) for change in CHANGES] == [change[2] for change in CHANGES]
    with tritonclient.grpc.InferenceServerClient(keyless.grpc_address) as client:
        client.load_model("m")
    assert scale_of(keyless, "m") == 2


def test_every_route_that_is_not_known_to_be_harmless_checks_for_a_change(keyless):
    """Holds for routes that are added later too."""
    checked = 0
    for template, methods in keyless.client.get("/openapi.json").json()["paths"].items():
        harmless = ("/infer", "/repository/index", "/v1/embeddings", "/embed", "/rerank", "/predict")
        if not template.endswith(harmless) and not template.startswith("/predictions/"):
            path = template.replace("{model}", "m").replace("{version}", "1")
            for method in methods.keys() & {"post", "put", "patch", "delete"}:
                assert status(keyless, method, path, {"origin": "null"}) in (403, 501), (method, path)
                checked += 1
    assert checked >= len(CHANGES)


@pytest.mark.parametrize(
    ("flags", "env", "text"),
    [
        (["--enable-model-api", "--host", "0.0.0.0"], {}, "set --admin-key"),
        (["--enable-model-api", "--grpc-address", "0.0.0.0", "--api-key", "k"], {}, "set --admin-key"),
        ([], {"EDGE_API_KEY": ""}, "key is empty"),
        ([], {"EDGE_APIKEY": "secret"}, "'EDGE_APIKEY' is not one of Edge's; did you mean EDGE_API_KEY?"),
        (["--allowed-host", "https://proxy.test"], {}, "expected one host name"),
        (["--admin-key-file", "/dev/null"], {}, "key is empty"),
    ],
)
def test_a_server_that_would_be_open_by_mistake_does_not_start(store, flags, env, text):
    with Server(store, *flags, env=env, wait=None) as server:
        assert server.process.wait(60) != 0
        assert text in server.log and "secret" not in server.log
