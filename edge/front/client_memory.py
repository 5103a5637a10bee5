"""Triton's system shared memory: the regions that clients register, and the reads and writes of one request.

Nothing is mapped. A client can shrink or rewrite its object at any time, so a mapping could fault, and bytes that were
checked could change. Inputs are copied with `pread` and checked afterwards; outputs are written with `pwrite`.
"""

import asyncio
import os
import resource
import stat
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from edge._native.account import Account, Charge
from edge.core.errors import BadRequest, NotFound, TooLarge, Unavailable, Unsupported, quoted
from edge.core.inference import InferRequest
from edge.core.settings import Settings
from edge.core.tensors import Tensor
from edge.front.body_budget import BodyBudget
from edge.front.codec_threads import LARGE_BYTES
from edge.front.costs import string_bytes
from edge.wire.framing import binary_tensor
from edge.wire.regions import Extent, SharedInput, SharedOutput

#: Where the C library keeps POSIX shared-memory objects.
FOLDER = "/dev/shm"
MAX_REGIONS = 1024
_MAX_NAME_CHARS = 255
# Semaphores, and the objects through which Triton talks to its Python models.
_RESERVED_PREFIXES = ("sem.", "triton_python_backend_shm_region_")
# Copying this much takes about as long as handing it to a thread. Each system call counts as one page.
_QUICK_BYTES, _PAGE_BYTES = 1 << 20, 4096
# A write waits while its client truncates the object, which is brief up to this size.
_SMALL_OBJECT_BYTES = 16 << 20
_THREADS = 8
_Result = TypeVar("_Result")


class RegionExists(BadRequest):
    grpc_code = "ALREADY_EXISTS"


class RegionStatus(Struct, frozen=True):
    name: str
    key: Annotated[str, Meta(description="The name of the POSIX shared-memory object.")]
    offset: Annotated[int, Meta(description="Where the region starts in that object.")]
    byte_size: int


class Region:
    """A registered range of an open object. Requests that use it keep it open after it has been unregistered."""

    def __init__(self, status: RegionStatus, fd: int, account: Account) -> None:
        self.status = status
        self._fd = fd
        #: For pages that did not exist until the server wrote to them, which the kernel counts as the server's.
        self._pages = Charge(account)
        self._pages_lock = threading.Lock()

    def check(self, extent: Extent) -> None:
        name, size_bytes = quoted(self.status.name), self.status.byte_size
        if extent.offset + extent.size_bytes > size_bytes:
            what = "offset" if extent.offset >= size_bytes else "offset + byte size"
            raise BadRequest(
                f"Invalid {what} for shared memory region: {name}; it has {size_bytes} bytes, "
                f"and the request names {extent.size_bytes} from offset {extent.offset}"
            )

    def read(self, extent: Extent) -> bytes:
        data = os.pread(self._fd, extent.size_bytes, self.status.offset + extent.offset)
        if len(data) < extent.size_bytes:
            raise self._shrunk()
        return data

    def is_quick_to_write(self) -> bool:
        """Whether the object is small, and all of its pages exist."""
        found = os.fstat(self._fd)
        return found.st_size <= found.st_blocks * 512 <= _SMALL_OBJECT_BYTES

    def write(self, extent: Extent, data: bytes | memoryview) -> None:
        start, rest = self.status.offset + extent.offset, memoryview(data)
        end = start + len(data)
        try:
            found = os.fstat(self._fd)
            if found.st_size < end:
                raise self._shrunk()
            if rest and found.st_blocks * 512 < found.st_size:
                self._charge_holes(start, end)
            while rest:
                rest = rest[os.pwrite(self._fd, rest, end - len(rest)) :]
        except OSError as error:
            name = quoted(self.status.name)
            raise BadRequest(f"shared memory region {name} cannot be written: {error.strerror}") from None

    def _charge_holes(self, start: int, end: int) -> None:
        with self._pages_lock:
            if (hole := os.lseek(self._fd, start, os.SEEK_HOLE)) < end:
                new_bytes = (-(-end // _PAGE_BYTES) - hole // _PAGE_BYTES) * _PAGE_BYTES
                most_bytes = self.status.byte_size + 2 * _PAGE_BYTES
                self._pages.take(min(self._pages.size_bytes + new_bytes, most_bytes), "new pages of shared memory")

    def _shrunk(self) -> BadRequest:
        return BadRequest(f"shared memory region {quoted(self.status.name)} has shrunk since it was registered")


class ClientMemory:
    """The regions by name. Its methods are for the event loop, and raise EdgeError."""

    def __init__(self, settings: Settings, account: Account, bodies: BodyBudget) -> None:
        self._is_allowed = settings.allow_client_shm
        #: Each holds a descriptor.
        self.max_regions = min(MAX_REGIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8) * self._is_allowed
        self._max_input_bytes = settings.http_max_input_size
        self._account, self._bodies = account, bodies
        self._regions: dict[str, Region] = {}
        self._open = weakref.WeakSet[Region]()
        # Not the codec threads, which must never wait for a client. They start when they are first needed.
        self._threads = ThreadPoolExecutor(_THREADS, "client-memory")

    def status(self, name: str = "") -> list[RegionStatus]:
        """Of all regions, if no name is given."""
        if name and name not in self._regions:
            raise NotFound(f"Unable to find system shared memory region: {quoted(name)}")
        return [self._regions[each].status for each in ([name] if name else sorted(self._regions))]

    def register(self, status: RegionStatus) -> None:
        self._check_allowed()
        if not 0 < len(status.name) <= _MAX_NAME_CHARS:
            raise BadRequest(f"a shared memory region's name has 1 to {_MAX_NAME_CHARS} characters")
        if status.name in self._regions:
            raise RegionExists(f"shared memory region {quoted(status.name)} already in manager")
        if len(self._open) >= self.max_regions:
            raise Unavailable(f"at most {self.max_regions} shared memory regions can be registered; unregister some")
        fd = _open_object(status)
        region = self._regions[status.name] = Region(status, fd, self._account)
        self._open.add(region)
        # The last close of a removed object frees its pages, which takes a while.
        loop = asyncio.get_running_loop()
        weakref.finalize(region, loop.call_soon_threadsafe, self._threads.submit, os.close, fd).atexit = False

    def unregister(self, name: str = "") -> None:
        """All of them, if no name is given. An unknown name is no error."""
        self._check_allowed()
        if name:
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def begin(self, request: InferRequest) -> "Transfer":
        """Finds the regions that a request names, and charges for its inputs."""
        self._check_allowed()
        regions, size_bytes, cost_bytes = {}, 0, 0
        for tensor in (*request.inputs, *request.outputs):
            if isinstance(tensor, (SharedInput, SharedOutput)):
                extent = tensor.extent
                region = regions[extent.region] = self._find(extent.region)
                region.check(extent)
                if isinstance(tensor, SharedInput):
                    size_bytes += extent.size_bytes
                    cost_bytes += extent.size_bytes + _PAGE_BYTES
        if size_bytes > self._max_input_bytes:
            raise TooLarge(
                f"the inputs in shared memory have {size_bytes} bytes, "
                f"and the limit is {self._max_input_bytes} (--http-max-input-size)"
            )
        body = Charge(self._account, is_body=True)
        self._bodies.charge(body, size_bytes, 0)
        return Transfer(request, regions, body, Charge(self._account), cost_bytes <= _QUICK_BYTES)

    def run(self, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        return asyncio.wrap_future(self._threads.submit(work))

    def _find(self, name: str) -> Region:
        if name not in self._regions:
            raise NotFound(f"Unable to find shared memory region: {quoted(name)}")
        return self._regions[name]

    def _check_allowed(self) -> None:
        if not self._is_allowed:
            raise Unsupported(
                "Client shared memory is disabled: system_shared_memory and 'shared_memory_region' "
                "need the server's flag --allow-client-shm"
            )


class Transfer:
    """One request's regions, as they were when it came, and the charges for what is read from them."""

    def __init__(
        self, request: InferRequest, regions: dict[str, Region], body: Charge, strings: Charge, is_quick: bool
    ) -> None:
        self._request, self._regions = request, regions
        self._body, self._strings = body, strings
        self.input_bytes = body.size_bytes
        self.is_quick_to_read = is_quick
        self._outputs = [output for output in request.outputs if isinstance(output, SharedOutput)]

    def read(self) -> InferRequest:
        """The request, with every input in the server's own memory and checked there."""
        request = self._request
        request.inputs = [self._read(each) if isinstance(each, SharedInput) else each for each in request.inputs]
        return request

    def is_quick_to_write(self, size_bytes: int) -> bool:
        """Given the size of all outputs."""
        for output in self._outputs:
            if size_bytes > LARGE_BYTES or not self._regions[output.extent.region].is_quick_to_write():
                return False
        return True

    def write(self, computed: list[Tensor]) -> None:
        """Nothing is written unless every output fits."""
        if not self._outputs:
            return
        data = {tensor.name: tensor.data for tensor in computed}
        wanted = [output for output in self._outputs if output.name in data]
        for output in wanted:
            if len(data[output.name]) > output.extent.size_bytes:
                raise BadRequest(
                    f"shared memory size specified with the request for output {quoted(output.name)} "
                    f"({output.extent.size_bytes} bytes) should be at least {len(data[output.name])} bytes "
                    "to hold the results"
                )
        for output in wanted:
            self._regions[output.extent.region].write(output.extent, data[output.name])

    def _read(self, shared: SharedInput) -> Tensor:
        data = self._regions[shared.extent.region].read(shared.extent)
        tensor = binary_tensor(shared.name, shared.datatype, shared.shape, data, "input", self._request.model)
        if tensor.datatype == "BYTES":
            self._strings.take(self._strings.size_bytes + string_bytes(tensor), "this request")
        return tensor


def _open_object(status: RegionStatus) -> int:
    """Opens a plain object that holds the whole region."""
    key, name = quoted(status.key), status.key.lstrip("/")
    if name in ("", ".", "..") or "/" in name or "\0" in name or len(status.key) > _MAX_NAME_CHARS:
        raise BadRequest(f"invalid shm key {key}: expected the name of a shared-memory object, such as '/input'")
    if name.startswith(_RESERVED_PREFIXES):
        raise BadRequest(f"invalid shm key {key}: it has a reserved prefix")
    try:
        # This only finds it, so that a link is not followed, and a FIFO or a device is not opened.
        found = os.open(f"{FOLDER}/{name}", os.O_PATH | os.O_NOFOLLOW)
        try:
            _check_object(os.fstat(found), status)
            return os.open(f"/proc/self/fd/{found}", os.O_RDWR | os.O_NONBLOCK)
        finally:
            os.close(found)
    except OSError as error:
        raise BadRequest(f"Unable to open shared memory region: {key}: {error.strerror}") from None


def _check_object(found: os.stat_result, status: RegionStatus) -> None:
    if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1 or found.st_dev != os.stat(FOLDER).st_dev:
        raise BadRequest(f"invalid shm key {quoted(status.key)}: it names a link, a folder or a special file")
    if status.offset + status.byte_size > found.st_size:
        raise BadRequest(
            f"failed to register shared memory region {quoted(status.name)}: invalid args; the object has "
            f"{found.st_size} bytes, and the region would end at {status.offset + status.byte_size}"
        )
