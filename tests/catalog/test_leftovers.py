"""What a server was writing in the state folder when it was killed."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.capped import CappedServer
from tests.support.control import EXPLICIT, put_archive, scale_of

#: Makes a thread of the server stop for good as it is about to give a temporary file its real name.
STALLING = """
import sys, threading

def stall(event, arguments):
    if event == "os.rename" and {prefix!r} in str(arguments[0]):
        print("stalled", file=sys.stderr, flush=True)
        threading.Event().wait()

sys.addaudithook(stall)
"""
start = partial(CappedServer, 1 << 30, prelude="")


@pytest.fixture
def url(tmp_path):
    put_archive(tmp_path / "site/new.mar", 3, name="new")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/new.mar"
        site.shutdown()


@pytest.mark.parametrize(
    ("pattern", "killed_flags", "next_flags"),
    [
        (".state.json-*", (), EXPLICIT),
        (".state.json-*", (), ("--model-control-mode", "poll")),
        ("archives/.unpacking-*", (), EXPLICIT),
        ("downloads/.downloading-*", (), (*EXPLICIT, "--no-config-snapshots")),
        ("unsaved-downloads/.downloading-*", ("--no-config-snapshots",), EXPLICIT),
    ],
)
def test_a_start_removes_what_a_killed_server_left_and_nothing_of_a_live_one(
    tmp_path, url, pattern, killed_flags, next_flags
):
    state, empty = tmp_path / "state", tmp_path / "empty"
    empty.mkdir()
    put_archive(tmp_path / "store/net.mar", 2)
    stalling = STALLING.format(prefix=pattern.rpartition("/")[2].rstrip("*"))
    flags = [tmp_path / "store", "--state-dir", state, "--no-allow-grpc"]
    # This one uses archives throughout, so no other server prunes them.
    with start(*flags) as sibling, ThreadPoolExecutor(1) as caller:
        copies = set(state.glob(".snapshots/*"))
        killed_flags = [*EXPLICIT, "--load-model", "net", "--allowed-urls", re.escape(url), *killed_flags]
        with start(*flags, *killed_flags, prelude=stalling) as killed:
            caller.submit(killed.client.post, f"/models?url={url}")
            killed.wait_for_log("stalled")
            in_use = {*state.glob(pattern), *state.glob(".snapshots/*")}
            assert any(state.glob(pattern)) and len(list(state.glob(".snapshots/*"))) == 2
            with start(empty, "--state-dir", state, *EXPLICIT, "--no-config-snapshots"):
                assert all(path.exists() for path in in_use)
            killed.stop(signal.SIGKILL)
        with start(empty, "--state-dir", state, *next_flags):
            assert {path for path in in_use if path.exists()} == copies
        assert scale_of(sibling, "net") == 2


def test_what_was_being_removed_goes_even_while_downloads_are_kept_for_a_damaged_state(tmp_path):
    (tmp_path / "store").mkdir()
    kept = put_archive(tmp_path / "state/downloads/0123/net.mar", 1)
    removing = put_archive(tmp_path / "state/downloads/.removing-0123/net.mar", 1).parent
    (tmp_path / "state/state.json").write_text('{"format": 1, "regis')
    with start(tmp_path / "store", *EXPLICIT, "--state-dir", tmp_path / "state"):
        assert kept.exists() and not removing.exists()
