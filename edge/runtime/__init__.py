"""Private: the worker's side, around an ONNX Runtime session."""
