import time

from edge._native.clock import monotonic


def test_its_readings_can_be_mixed_with_pythons():
    readings = [read() for _ in range(1000) for read in (time.monotonic, monotonic)]
    assert readings == sorted(readings)
