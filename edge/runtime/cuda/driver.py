"""The few calls of CUDA's driver API that the fast paths make.

The driver is on every box that has a GPU, under one name whichever CUDA release ONNX Runtime was built for. It shares
the device's primary context, and its streams, with the runtime API that ONNX Runtime uses.
"""

import contextlib
import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from edge.runtime.cuda.libraries import DRIVER
from edge.runtime.lanes import address_of

_NOT_READY = 600
_STREAM_NON_BLOCKING, _EVENT_WITHOUT_TIMING = 1, 2
_HANDLE = POINTER(c_void_p)
_ARGUMENTS: dict[str, list[Any]] = {
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamCreate": [_HANDLE, c_uint],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventSynchronize": [c_void_p],
}


class CudaError(Exception):
    """Worded as ONNX Runtime words it, so that `failures` can tell what it means."""


class Driver:
    """One GPU, for the thread that makes this. Memory is given back when `held` is closed."""

    def __init__(self, device_id: int, held: contextlib.ExitStack) -> None:
        self.device_id = device_id
        self._held = held
        self._library = ctypes.CDLL(DRIVER)
        for name, types in _ARGUMENTS.items():
            getattr(self._library, name).argtypes = types
        device, context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), device_id)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)

    def allocate(self, size_bytes: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), size_bytes)
        self._held.callback(self._library.cuMemFree_v2, address)
        return address.value

    def lock(self, memory: memoryview) -> None:
        """Page-locks a mapping, so that copies use it directly and can run in the background."""
        self._call("cuMemHostRegister_v2", address_of(memory), len(memory), 0)
        # The mapping must outlive its registration, so the callback holds it.
        self._held.callback(lambda: self._library.cuMemHostUnregister(address_of(memory)))

    def new_stream(self) -> int:
        """It does not wait for the default stream, nor that for it."""
        return self._create("cuStreamCreate", _STREAM_NON_BLOCKING)

    def new_event(self) -> "Event":
        return Event(self, self._create("cuEventCreate", _EVENT_WITHOUT_TIMING))

    def copy_in(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync_v2", target, source, size_bytes, stream)

    def copy_out(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync_v2", target, source, size_bytes, stream)

    def copy_on_device(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        self._call("cuMemcpyDtoDAsync_v2", target, source, size_bytes, stream)

    def settle(self) -> None:
        """After a failure, waits for whatever was queued. An error that lasts shows again at the next call."""
        self._library.cuCtxSynchronize()

    def _create(self, function: str, flags: int) -> int:
        handle = c_void_p()
        self._call(function, byref(handle), flags)
        return handle.value or 0

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(code, byref(text))
            raise CudaError(f"CUDA failure {code}: {(text.value or b'unknown').decode(errors='replace')} ({function})")


class Event:
    """A point in one stream that another stream, or the worker, can wait for."""

    def __init__(self, driver: Driver, handle: int) -> None:
        self._driver = driver
        self._handle = handle

    def record(self, stream: int) -> None:
        self._driver._call("cuEventRecord", self._handle, stream)

    def link(self, earlier_stream: int, later_stream: int) -> None:
        """What is put on the later stream from now on waits for all that is on the earlier one now."""
        if earlier_stream != later_stream:
            self.record(earlier_stream)
            self._driver._call("cuStreamWaitEvent", later_stream, self._handle, 0)

    def is_reached(self) -> bool:
        """Also after an error, which `wait` then raises."""
        return bool(self._driver._library.cuEventQuery(self._handle) != _NOT_READY)

    def wait(self) -> None:
        self._driver._call("cuEventSynchronize", self._handle)
