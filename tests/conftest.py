import gc
import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

#: They take long for their few tests. Started last, they would leave the other processes idle.
_FIRST = ("test_gpu_report.py", "test_forwarding.py", "_under_a_cap.py", "test_random_graphs.py", "test_session.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting makes objects that live for ever, which every full pass of the garbage collector would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.name.endswith(_FIRST))
