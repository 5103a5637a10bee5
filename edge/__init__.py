"""Edge, an inference server for ONNX models.

The public Python interfaces are `edge.handler` and the names in `edge.payloads.__all__`. Every other module is
private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
