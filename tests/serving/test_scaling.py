import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import graphs
from tests.support.control import children, describe, pids, scale_of
from tests.support.server import Server


def test_a_standing_queue_adds_a_worker_and_idleness_removes_it(tmp_path):
    graphs.save(graphs.slow(), tmp_path / "m/model.onnx")
    (tmp_path / "m/model-config.yaml").write_text("minWorkers: 1\nmaxWorkers: 2\nidleTimeout: 0.5\nbatchSize: 0")
    with Server(tmp_path, "--no-allow-grpc") as server, ThreadPoolExecutor(8) as threads:
        stop = threading.Event()

        def call(value):
            while not stop.is_set():
                assert scale_of(server, "m", value) == 1

        assert len(describe(server, "m")["workers"]) == 1
        calls = [threads.submit(call, 150_000 + number) for number in range(8)]
        try:
            server.wait_until(lambda: len(pids(server, "m")) == 2, "a second worker")
        finally:
            stop.set()
        for each in calls:
            each.result()
        server.wait_until(lambda: len(children(server)) == 1, "the spare worker to go")
        assert scale_of(server, "m") == 1
