"""Keys and certificates change under a running server."""

import contextlib
import itertools
import os
import queue
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from edge.core.errors import StartupError
from edge.core.settings import Settings
from edge.host.credentials import Credentials
from edge.host.keys import KeyFile, read_key_file
from tests.support.certificates import make_certificate
from tests.support.control import control, put_model
from tests.support.grpc_calls import answer, request
from tests.support.model_folders import write
from tests.support.scrape import metric
from tests.support.server import Server, outputs_of, tensor

OLD = "the-key-of-last-year"


class Secret:
    """A folder that is laid out, and changed, as the kubelet does a mounted Secret."""

    def __init__(self, folder, **files):
        self.folder, self._files, self._numbers = folder, {}, itertools.count()
        self.update(**files)
        for name in files:
            (folder / name).symlink_to(f"..data/{name}")

    def update(self, **files):
        self._files |= files
        revision = f"..{next(self._numbers)}"
        for name, content in self._files.items():
            write(self.folder / revision / name, content)
        (self.folder / "..data_tmp").symlink_to(revision)
        (self.folder / "..data_tmp").replace(self.folder / "..data")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Three certificates, good for 2, 3 and 4 days, each with its key."""
    made = [make_certificate(tmp_path_factory.mktemp("pair"), days) for days in (2, 3, 4)]
    return [{"chain": certificate.read_bytes(), "key": key.read_bytes()} for certificate, key in made]


@pytest.fixture(scope="module")
def running(tmp_path_factory, pairs):
    home = tmp_path_factory.mktemp("home")
    put_model(home / "store/m", 2)
    secret = Secret(home / "secret", api="first\n", admin="root\n", **pairs[0])
    files = {"api-key-file": "api", "admin-key-file": "admin", "tls-cert": "chain", "tls-key": "key"}
    flags = [part for flag, name in files.items() for part in (f"--{flag}", secret.folder / name)]
    flags += ["--enable-model-api", "--load-model", "m", "--payload-header", "x-note"]
    roots = b"".join(pair["chain"] for pair in pairs)
    trust = ssl.create_default_context(cadata=roots.decode())
    with Server(home / "store", *flags, f"--payload-processor=file://{home}/capture", verify=trust) as server:
        server.secret, server.roots, server.trust, server.capture = secret, roots, trust, home / "capture"
        yield server


@pytest.fixture
def server(running, pairs):
    running.secret.update(api="first\n", admin="root\n", **pairs[0])
    running.client.headers["authorization"] = "Bearer first"
    read_now(running, "the certificate is read again")
    return running


def read_now(server, last_line):
    seen = len(server.log)
    server.process.send_signal(signal.SIGHUP)
    server.wait_until(lambda: last_line in server.log[seen:].partition("SIGHUP")[2])


def status_with(server, key):
    return server.client.get("/v2/models/m", headers={"authorization": f"Bearer {key}"}).status_code


def presents(server, pair):
    """Whether a new connection to each port gets this certificate."""
    found = set()
    for port in server.ports.values():
        with server.trust.wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1"
        ) as tls:
            found.add(tls.getpeercert(binary_form=True))
    return found == {ssl.PEM_cert_to_DER_cert(pair["chain"].decode())}


def days_left(server):
    return round((metric(server, "edge_certificate_expiry_timestamp_seconds") - time.time()) / 86400)


@contextlib.contextmanager
def http_caller(server):
    with httpx.Client(base_url=server.url, verify=server.trust, trust_env=False, timeout=60) as client:
        yield lambda x, key: outputs_of(
            client.post(
                "/v2/models/m/infer", json={"inputs": [tensor("x", x)]}, headers={"authorization": f"Bearer {key}"}
            )
        )["y"]


@contextlib.contextmanager
def grpc_caller(server):
    credentials, options = grpc.ssl_channel_credentials(server.roots), [("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(server.grpc_address, credentials, options) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        yield lambda x, key: answer(infer(request("m", x), metadata=[("authorization", f"Bearer {key}")], timeout=60))


class Load:
    """On each protocol, a caller that keeps its connection and one that makes a new one for each call."""

    def __init__(self, server, key):
        self.key, self._server, self._stopping = key, server, False
        kinds = list(itertools.product((http_caller, grpc_caller), (True, False)))
        self._counts, self._threads = [0] * len(kinds), ThreadPoolExecutor(len(kinds))
        self._callers = [self._threads.submit(self._call, number, *kind) for number, kind in enumerate(kinds)]

    def close(self):
        self._stopping = True
        self._threads.shutdown()
        for caller in self._callers:
            caller.result()

    def go_round(self):
        """Until each caller has had an answer to a call that began after this did."""
        before = list(self._counts)
        self._server.wait_until(
            lambda: (
                all(new > old + 1 for new, old in zip(self._counts, before, strict=True))
                or any(caller.done() for caller in self._callers)
            )
        )

    def _call(self, number, connect, keeps):
        while not self._stopping:
            with connect(self._server) as call:
                while not self._stopping:
                    x = np.full((1, 4), 1000 * number + self._counts[number], np.float32)
                    assert np.array_equal(np.ravel(call(x, self.key)), 2 * x.ravel())
                    self._counts[number] += 1
                    time.sleep(0.01 if keeps else 0.05)
                    if not keeps:
                        break


def test_a_key_and_a_certificate_are_rotated_under_load_and_no_call_fails(server, pairs):
    with contextlib.closing(Load(server, "first")) as load:
        load.go_round()
        assert presents(server, pairs[0]) and days_left(server) == 2
        server.secret.update(api="second\nfirst\n", **pairs[1])
        server.wait_until(lambda: days_left(server) == 3 and status_with(server, "second") == 200)
        assert presents(server, pairs[1])
        load.go_round()
        load.key = "second"
        load.go_round()

        # In place this time, and the certificate well before its key.
        assert status_with(server, "first") == 200
        write(server.secret.folder / "api", "second\n")
        write(server.secret.folder / "chain", pairs[2]["chain"])
        server.wait_for_log("the key is not that of the chain's first certificate; the certificate in use stays")
        load.go_round()
        assert presents(server, pairs[1])
        write(server.secret.folder / "key", pairs[2]["key"])
        server.wait_until(lambda: days_left(server) == 4)
        load.go_round()
        assert presents(server, pairs[2]) and metric(server, "edge_credential_reload_failed") == 0
    # The connection that had sent it is still open.
    assert status_with(server, "first") == 401
    with grpc_caller(server) as call, pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        call(np.ones((1, 4), np.float32), "first")


def test_an_open_stream_outlasts_a_new_key_but_not_the_removal_of_its_own(server):
    x, messages = np.ones((1, 4), np.float32), queue.Queue()
    with grpc.secure_channel(server.grpc_address, grpc.ssl_channel_credentials(server.roots)) as channel:
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            iter(messages.get, None), metadata=[("authorization", "Bearer first")], timeout=60
        )
        for keys in ("first\n", "first\nsecond\n", "second\n"):
            server.secret.update(api=keys)
            read_now(server, "the certificate is read again")
            messages.put(request("m", x))
            if "first" in keys:
                assert np.ravel(answer(next(replies).infer_response))[0] == 2
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(replies)
        messages.put(None)


def test_the_admin_key_changes_too_and_no_key_reaches_a_capture(server):
    server.secret.update(admin="boss\n")
    read_now(server, "the certificate is read again")
    for key, expected in (("root", 401), ("first", 401), ("boss", 200)):
        server.client.headers["authorization"] = f"Bearer {key}"
        assert control(server, "load", "m").status_code == expected
    body = {"inputs": [tensor("x", np.ones((1, 4), np.float32))]}
    for note in ("key=root", "key=boss", "harmless"):
        assert server.client.post("/v2/models/m/infer", json=body, headers={"x-note": note}).status_code == 200

    def captured():
        return "".join(file.read_text() for file in server.capture.glob("*.jsonl"))

    server.wait_until(lambda: "harmless" in captured())
    assert "key=" not in captured()


def expired(pair, folder):
    write(folder / "index", "")
    write(
        folder / "ca.cnf",
        "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\npolicy=any\n[any]\nCN=supplied\n",
    )
    write(folder / "key", pair["key"])
    for command in (
        "req -new -key key -subj /CN=old -out request",
        "ca -config ca.cnf -batch -selfsign -keyfile key -md sha256 -in request -out chain "
        "-startdate 20200101000000Z -enddate 20200102000000Z",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return (folder / "chain").read_bytes()


@pytest.mark.parametrize("fault", ["empty", "gone", "garbled", "cut", "expired"])
def test_bad_files_keep_what_is_in_force_and_say_so(server, pairs, tmp_path, fault):
    keys_cause, chain_cause = {
        "empty": ("key is empty", "not a whole PEM file"),
        "gone": ("No such file", "No such file"),
        "garbled": ("line 2: the api key", "not a whole PEM file"),
        "cut": ("line 2: the key seems cut short", "not a whole PEM file"),
        "expired": ("key is empty", "it expired on 2020-01-02 00:00 UTC"),
    }[fault]
    if fault == "gone":
        for name in ("api", "chain"):
            (server.secret.folder / name).resolve().unlink()
    elif fault in ("garbled", "cut"):
        server.secret.update(api="next\nhush" if fault == "cut" else "next\nhush hush\n", chain=pairs[0]["chain"][:200])
    else:
        server.secret.update(api="#first\n\n", chain=expired(pairs[0], tmp_path) if fault == "expired" else "")
    read_now(server, "the certificate in use stays")
    problems = server.client.get("/status").json()["credential_problems"]
    assert problems.keys() == {"api_key", "certificate"}
    assert keys_cause in problems["api_key"] and chain_cause in problems["certificate"]
    assert f"{problems['api_key']}; the set of keys in use stays" in server.log and "hush" not in server.log
    assert metric(server, "edge_credential_reload_failed") == 2
    assert [status_with(server, key) for key in ("first", "next", "#first")] == [200, 401, 401]
    assert presents(server, pairs[0])


def test_a_key_file_is_read_as_an_editor_saves_it(tmp_path):
    file = write(tmp_path / "keys", "\ufeff# until March\r\none \r\n\r\n  #retired\r\ntwo")
    assert read_key_file("api", str(file)) == ("one", "two")
    file.write_text("one\n", encoding="utf-16")
    with pytest.raises(StartupError, match=r"line 1: .*printable ASCII"):
        read_key_file("api", str(file))


@pytest.mark.parametrize(
    ("text", "is_whole"),
    [("old", True), ("n" * 16, True), ("n\n", True), ("old\n#", True), ("n" * 15, False), ("k" * 31, False)],
)
def test_a_running_server_does_not_take_a_part_of_a_key_for_a_key(tmp_path, text, is_whole):
    file = str(write(tmp_path / "keys", text))
    with contextlib.nullcontext() if is_whole else pytest.raises(StartupError, match="seems cut short"):
        assert KeyFile("api", file).read({b"old", b"k" * 32}) == read_key_file("api", file)


@pytest.mark.parametrize(
    ("before", "after", "is_joined"),
    [
        (OLD, f"{OLD}new\n", True),
        (OLD, OLD + "n" * 16, True),
        (OLD, f"{OLD}-2", False),
        (OLD, f"{OLD}\n{OLD}new\n", False),
        (f"{OLD}\n", f"{OLD}new\n", False),
    ],
)
def test_a_key_that_is_appended_to_an_unended_line_does_not_replace_both(tmp_path, before, after, is_joined):
    path, known = write(tmp_path / "keys", before), {OLD.encode()}
    file = KeyFile("api", str(path))
    assert file.read(known) == (OLD,)
    path.write_text(after)
    for _ in range(2):
        with pytest.raises(StartupError, match="line 1: a key seems joined") if is_joined else contextlib.nullcontext():
            assert file.read(known) == tuple(after.split())


def test_a_pipe_is_not_read_a_second_time(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert Credentials(Settings(api_key="one", api_key_file=str(tmp_path / "pipe"))).problems == {}
