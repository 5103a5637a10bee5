"""Reads what processors have done: their metrics and their files."""

import json
import re
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures" / "payloads"


def metric(server, name, label):
    text = server.client.get("/metrics", params={"name[]": f"edge_payload_{name}"}).text
    return int(float(re.search(rf'(?m)^edge_payload_{name}{{processor="{re.escape(label)}"}} (\S+)', text)[1]))


def wait_for_metric(server, name, label, value):
    server.wait_until(lambda: metric(server, name, label) >= value, f"{value} {name} of {label}")
    assert metric(server, name, label) == value


def whole_lines(*paths):
    """Parsed as strict JSON, as any other program would."""

    def refuse(token):
        raise AssertionError(f"{token} is not JSON")

    texts = [path.read_text() for path in paths if path.exists()]
    return [json.loads(line, parse_constant=refuse) for text in texts for line in text.split("\n")[:-1]]


def captured(folder):
    return whole_lines(*sorted(folder.glob("payloads-*.jsonl")))
