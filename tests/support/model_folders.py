"""Lays out model files for tests that read them but do not run them."""

from pathlib import Path

from edge.repository.sources.layout import discover, examples_path, read_model

GRAPH = Path(examples_path(), "half_plus_two", "model.onnx").read_bytes()


def lay_out(root, *graphs):
    for name in graphs:
        write(root / name, GRAPH)
    return root


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, **options):
    """The versions of the one model at `path`."""
    (source,) = discover(str(path))
    return read_model(source, unpack_dir=str(path.parent / ".unpacked"), **options)
