"""Reads a server's metrics."""

import re

_SAMPLE = re.compile(r"(\w+)(?:\{(.*)\})? (\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def samples(server, name):
    """The labels and value of each sample with exactly this name."""
    lines = server.client.get("/metrics", params={"name[]": name}).text.splitlines()
    found = [_SAMPLE.fullmatch(line) for line in lines if not line.startswith("#")]
    return [(dict(_LABEL.findall(each[2] or "")), float(each[3])) for each in found if each[1] == name]


def metric(server, name, **labels):
    """The sum of the samples that have these labels. There must be one."""
    values = [value for given, value in samples(server, name) if labels.items() <= given.items()]
    assert values, f"no {name} with {labels}"
    return sum(values)
