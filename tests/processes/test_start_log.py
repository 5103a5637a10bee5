from edge.processes.policy import Death
from edge.processes.start_log import FailedStarts, StartOutput
from tests.support.control import ask, put_model
from tests.support.model_folders import write
from tests.support.server import Server

HANDLER = """
import time
from pathlib import Path

print("\\x1b[1;31mstarting\\x1b[m at", time.time())
cause = Path({cause!r}).read_text()
with open({tries!r}, "a") as tries:
    tries.write("x")
raise RuntimeError(cause)
"""


def test_a_failure_that_goes_on_is_logged_once_and_a_new_one_in_full_without_colours(tmp_path):
    cause = write(tmp_path / "cause", "no licence")
    tries = {"kept": write(tmp_path / "kept-tries", ""), "on_demand": write(tmp_path / "on-demand-tries", "")}
    for name, workers in (("kept", 1), ("on_demand", 0)):
        folder = put_model(tmp_path / "models" / name, 1, f"handler: handler.py\nminWorkers: {workers}").parent
        write(folder / "handler.py", HANDLER.format(tries=str(tries[name]), cause=str(cause)))
    with Server(tmp_path / "models", "--no-allow-grpc", wait="listening") as server:
        assert ask(server, "on_demand").status_code == 503
        server.wait_until(lambda: all(len(file.read_text()) >= 2 for file in tries.values()), "a second try")
        cause.write_text("no network")
        for name in tries:
            server.wait_for_log(f"{name}/1 worker 0: RuntimeError: no network")
            assert server.log.count(f"{name}/1 worker 0 cannot load") == 2
            assert server.log.count(f"{name}/1 worker 0: starting at") == 2
        assert "[1;31m" not in server.log


def test_a_retry_is_shown_if_it_works_and_only_a_few_times_if_it_never_says_the_same():
    failures, shown = FailedStarts(0), []
    for word in "abcdefgh":
        assert failures.is_new_death(Death("load_failed", f"failed at {ord(word):#x}")) == (word == "a")
        output = StartOutput(shown.append, is_retry=True)
        output.add(word)
        output.end(failures)
    output = StartOutput(shown.append, is_retry=True)
    output.add("loading")
    output.end(None)
    output.add("working")
    assert shown == [*"abcd", "loading", "working"]
