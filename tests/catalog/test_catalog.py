import pytest

from tests.support.control import EXPLICIT, ask, control, index, put_archive, put_model, scale_of
from tests.support.server import Server


@pytest.mark.parametrize("mode", ["none", "poll", "explicit"])
def test_models_that_cannot_load_at_start_heal_when_they_are_mended(tmp_path, mode):
    put_model(tmp_path / "typo", 2, "minWorkerz: 1")
    put_model(tmp_path / "misfit", 3)
    (tmp_path / "misfit/config.pbtxt").write_text('input [{name: "nope", data_type: TYPE_FP32, dims: [-1, 4]}]')
    (tmp_path / "net-1.mar").write_bytes(b"PK half")
    flags = ["--model-control-mode", mode, "--repository-poll-secs", "0.1", "--no-allow-grpc"]
    with Server(tmp_path, *flags, *["--load-model", "*"] * (mode == "explicit"), wait="loaded") as server:
        assert [ask(server, model).status_code for model in ("typo", "misfit", "net-1")] == [503] * 3
        assert "did you mean minWorkers" in index(server, "typo")[0]["reason"]
        assert not server.is_ready()
        (tmp_path / "typo/model-config.yaml").write_text("minWorkers: 1")
        (tmp_path / "misfit/config.pbtxt").unlink()
        put_archive(tmp_path / "net-1.mar", 4)
        server.wait_until(lambda: len(index(server, ready=True)) == 3 and server.is_ready())
        assert [scale_of(server, model) for model in ("typo", "misfit", "net")] == [2, 3, 4]

        if mode != "explicit":
            for action in ("load", "unload"):
                reply = control(server, action, "typo")
                assert reply.status_code == 503
                assert "explicit model load / unload is not allowed" in reply.text
            for method, path in [("POST", ""), ("PUT", "/net"), ("PUT", "/net/1.0/set-default"), ("DELETE", "/net")]:
                reply = server.client.request(method, f"/models{path}")
                assert (reply.status_code, reply.json()["type"]) == (405, "MethodNotAllowedException")


def test_an_unknown_load_model_stops_the_start(tmp_path):
    put_model(tmp_path / "real", 2)
    with Server(tmp_path, *EXPLICIT, "--load-model", "reel", wait=None) as server:
        assert server.process.wait(60) != 0
        assert "--load-model reel: there is no such model (found: real)" in server.log
