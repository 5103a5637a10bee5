"""Private: the Open Inference Protocol and Triton's extensions, over HTTP."""
