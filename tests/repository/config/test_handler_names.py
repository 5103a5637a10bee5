"""A handler's name as TorchServe's register call spells it."""

import pytest

from edge.repository.config.handler_names import resolve_handler
from tests.support.model_folders import write


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("some/path/image_classifier.py:handle", "image_classifier"),
        ("ts.torch_handler.image_classifier", "image_classifier"),
        ("/home/me/mine.py:handle", "mine.py"),
        ("mine", "mine.py"),
        ("code/inner.py", "code/inner.py"),
        ("text_embedder", "text_embedder"),
        ("text_embedder.py", "text_embedder.py"),
        ("../mine.py", "../mine.py"),
        ("absent.py", "absent.py"),
    ],
)
def test_a_name_means_the_models_own_file_or_else_a_built_in_handler(tmp_path, given, meant):
    for name in ("mine.py", "code/inner.py", "text_embedder.py"):
        write(tmp_path / name, "")
    assert resolve_handler(given, [str(tmp_path)], ("image_classifier", "text_embedder")) == meant
