import configparser
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from edge.cli.flags import flags
from edge.core.settings import Settings
from tests.support.puppets import Puppet
from tests.support.server import Server

FOLDER = Path(__file__).parents[2] / "deploy/systemd"
EXTENSION = "EXTEND_TIMEOUT_USEC=60000000"

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")


def receive_until(channel, wanted):
    """The messages that came before it."""
    return list(iter(lambda: channel.recv(4096).decode(), wanted))


@pytest.fixture(params=["cpu", "gpu"])
def unit(request, tmp_path):
    """systemd checks that the program exists."""
    text = (FOLDER / "edge.service").read_text().replace("/usr/local/bin/edge", sys.executable)
    (tmp_path / "edge.service").write_text(text)
    if request.param == "gpu":
        (tmp_path / "edge.service.d").mkdir()
        shutil.copy(FOLDER / "gpu.conf", tmp_path / "edge.service.d")
    return tmp_path / "edge.service"


@needs_systemd
def test_systemd_has_nothing_to_say_about_the_unit(unit):
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # An unknown key is only a warning, and other units of this machine may have warnings of their own.
    assert result.returncode == 0 and "edge.service" not in result.stderr, result.stderr


@needs_systemd
def test_the_unit_is_hardened(unit):
    subprocess.run(["systemd-analyze", "security", "--offline=true", "--threshold=25", unit], check=True)


def test_the_unit_sets_real_variables_and_leaves_time_to_drain():
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(FOLDER / "edge.service")
    service = parser["Service"]
    names = {pair.partition("=")[0] for pair in service["Environment"].split()} - {"HOME"}
    assert names and names <= {variable for flag in flags() for variable in flag.variables}
    assert service["ExecReload"] == "kill -HUP $MAINPID"
    assert int(service["TimeoutStopSec"]) > Settings().exit_timeout_secs


@pytest.mark.parametrize(("abstract", "log_format"), [(False, "text"), (True, "json")])
def test_systemd_hears_of_readiness_life_and_shutdown(tmp_path, abstract, log_format):
    address = f"@edge-{uuid.uuid4()}" if abstract else str(tmp_path / "notify")
    environment = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "600000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(address.replace("@", "\0") if abstract else address)
        channel.settimeout(60)
        with Server("--log-format", log_format, wait="listening", env=environment) as server:
            assert set(receive_until(channel, "READY=1")) <= {"WATCHDOG=1", EXTENSION}
            assert server.is_ready()
            for _ in range(3):
                assert receive_until(channel, "WATCHDOG=1") == []
            server.process.send_signal(signal.SIGTERM)
            assert set(receive_until(channel, "STOPPING=1")) <= {"WATCHDOG=1"}
            assert server.process.wait(60) == 0


def test_the_start_is_extended_while_a_model_loads(tmp_path):
    puppet, address = Puppet(tmp_path / "models"), f"edge-{uuid.uuid4()}"
    puppet.set("hold-load")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(f"\0{address}")
        channel.settimeout(60)
        with Server(tmp_path / "models", wait="listening", env={"NOTIFY_SOCKET": f"@{address}"}):
            assert receive_until(channel, EXTENSION) == []
            puppet.clear("hold-load")
            assert set(receive_until(channel, "READY=1")) <= {EXTENSION}
