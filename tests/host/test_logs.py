import json
import re
import subprocess
import sys
import time

import pytest

from edge.host import logs
from tests.support.puppets import Puppet
from tests.support.server import Server, tensor

FORGERY = "x\n2030-01-01T00:00:00.000Z ERROR   forged\r\x1b[2J\x85\u2028\u202e"
PRELUDE = "import logging, os, sys; from edge.host.logs import *; start_logging(sys.argv[1] == 'json', 'info')\n"


@pytest.fixture(scope="module", params=[("text", "--express"), ("json", "--no-express")], ids=["text", "json"])
def puppet(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    puppet = Puppet(repository)
    puppet.log_format, lane = request.param
    with Server(repository, lane, "--log-format", puppet.log_format, "--access-log") as puppet.server:
        yield puppet


def post(puppet, text, model="puppet", headers=None, **fields):
    body = {"inputs": [tensor("data", [text])], **fields}
    return puppet.server.client.post(f"/v2/models/{model}/infer", json=body, headers=headers)


def lines_with(puppet, text, count=1):
    def found():
        return [line for line in puppet.server.log.split("\n")[:-1] if text in line]

    return puppet.server.wait_until(lambda: len(found()) >= count and found(), f"{text!r} in the log")


def run_logging(code, log_format="text"):
    command = [sys.executable, "-c", f"{PRELUDE}{code}\nlogging.shutdown()", log_format]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stderr.splitlines()


def test_a_request_id_is_kept_or_made_and_is_in_the_reply_and_the_log(puppet):
    given = post(puppet, "hello", "absent", {"x-request-id": "trace-17"})
    assert given.headers["x-request-id"] == "trace-17"
    failure, access = lines_with(puppet, "trace-17", count=2)
    assert "404 for 'absent'" in failure and "POST '/v2/models/absent/infer'" in access
    made = [post(puppet, "hello").headers["x-request-id"] for _ in range(2)]
    assert made[0] != made[1]
    (line,) = lines_with(puppet, made[1])
    if puppet.log_format == "json":
        entry = json.loads(line)
        assert entry.keys() == {"time", "level", "message", "status", "ms", "bytes", "client", "request_id"}
        assert (entry["level"], entry["status"], entry["client"]) == ("info", 200, "127.0.0.1")
    else:
        assert re.match(r"[\d-]{10}T[\d:.]{12}Z INFO +POST \S+ status=200 ms=[\d.]+ bytes=\d+ client=127.0.0.1 ", line)


def test_worker_output_carries_its_models_name(puppet):
    post(puppet, "print from the handler")
    lines_with(puppet, "puppet/1 worker 0: from the handler")


def test_a_callers_text_can_forge_neither_a_line_nor_a_header(puppet):
    client = puppet.server.client
    replies = [
        post(puppet, f"print {FORGERY}"),
        post(puppet, "hello", "x%0D%0Ax-forged:%201%0A2030-01-01", id=FORGERY),
        client.post("/v2/models/puppet/infer", json={"inputs": [tensor(FORGERY, [1])]}),
        client.post("/v2/models/puppet/infer", json={FORGERY: 1}),
        client.post("/v2/models/puppet/infer", content=FORGERY),
        client.get("/x%0D%0Ax-forged:%201%0A2030-01-01"),
        post(puppet, "hello", headers={"x-request-id": "a status=500"}),
        post(puppet, "hello", headers={"x-request-id": "a" * 5000}),
    ]
    assert [reply.status_code for reply in replies] == [200, 404, 400, 400, 400, 404, 200, 200]
    for reply in replies:
        assert "x-forged" not in reply.headers and re.fullmatch(r"\w+-\w+", reply.headers["x-request-id"])
    lines_with(puppet, replies[-1].headers["x-request-id"])
    lines_with(puppet, "forged", count=6)
    for line in puppet.server.log.split("\n")[:-1]:
        assert line.isprintable() and not line.startswith("2030")
        assert puppet.log_format == "text" or json.loads(line)["time"][:4] != "2030"


def test_floods_are_cut_short_and_do_not_hide_the_servers_own_faults(puppet):
    began = time.monotonic()
    for _ in range(200):
        assert post(puppet, "hello", "flood").status_code == 404
    assert post(puppet, "babble 5000").status_code == 200
    assert post(puppet, "fits 0").status_code == 503
    lines_with(puppet, "503 for 'puppet'")
    elapsed_s = time.monotonic() - began
    assert len(lines_with(puppet, "404 for 'flood'")) <= 51 + 2 * elapsed_s
    assert len(lines_with(puppet, "chatter")) <= 201 + 20 * elapsed_s


def test_a_flood_guard_says_how_many_lines_it_left_out(monkeypatch, caplog):
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(logs, "time", clock)
    guard = logs.FloodGuard(burst=3, per_second=2)
    for clock.now in [0] * 10 + [0.499, 0.5] + [1000] * 10:
        guard.log(40, "line")
    assert [record.fields.get("similar_lines_left_out") for record in caplog.records] == [
        *(None, None, None, 8),
        *(None, None, None),
    ]


def test_a_field_cannot_pass_for_two_or_break_its_line():
    code = "log.info('%s', 'a' * 9999, extra={'fields': {'id': 'a status=200\\u2028\\ud800'}})"
    (text,) = run_logging(code)
    assert text.endswith(r'a id="a status=200\\u2028\\ud800"') and len(text) < 4100
    (entry,) = map(json.loads, run_logging(code, "json"))
    assert entry["id"] == r"a status=200\u2028\ud800"


def test_a_traceback_is_one_record_and_a_repeated_one_cannot_flood():
    code = "for _ in range(500): log.error('failed', exc_info=ValueError('x\\n2030 forged'))"
    entries = list(map(json.loads, run_logging(code, "json")))
    assert 20 <= len(entries) < 40 and entries[0]["traceback"] == ["ValueError: x", "2030 forged"]
    assert run_logging(code)[1:3] == ["    ValueError: x", "    2030 forged"]


def test_a_line_that_cannot_be_formatted_does_not_fail_whoever_logged_it():
    notice, following = run_logging("log.info('%d', 'text'); log.info('next')")
    assert "could not be logged: TypeError" in notice and following.endswith("next")


@pytest.mark.parametrize("blocking", [True, False])
def test_a_stalled_reader_of_the_log_stalls_nothing_and_is_told_what_it_missed(blocking):
    code = f"""
os.set_blocking(2, {blocking})
for index in range(15_000): log.info("line %d", index)
print("not stalled", flush=True)
while sys.stdin.readline(): log.info("again")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PRELUDE + code, "text"], text=True, **pipes) as child:
        assert child.stdout.readline() == "not stalled\n"
        for index in range(10_000):
            assert child.stderr.readline().endswith(f" line {index}\n")
        print(file=child.stdin, flush=True)
        assert any("log lines were dropped" in line for line in child.stderr)
        child.kill()
