import pytest

from tests.support import graphs
from tests.support.python_models import write_test_repository
from tests.support.server import Server


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    write_test_repository(folder)
    graphs.save(graphs.identity("INT32", ("n",)), folder / "onnx_identity" / "1" / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def server(repository, request):
    """With the module's MODELS."""
    loads = [f"--load-model={name}" for name in request.module.MODELS]
    with Server(repository, "--model-control-mode=explicit", *loads) as server:
        yield server
