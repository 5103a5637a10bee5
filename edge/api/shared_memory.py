"""The routes of Triton's system shared memory."""

from typing import Annotated

from litestar import Response
from litestar.params import FromPath
from msgspec import Meta, Struct

from edge.api.oip import decode_body
from edge.api.responses import HttpRequest
from edge.front.client_memory import RegionStatus
from edge.front.context import Context
from edge.wire.schemas import Count


class RegisterRequest(Struct, frozen=True):
    key: Annotated[str, Meta(description="The name of a POSIX shared-memory object.", examples=["/input"])]
    byte_size: Count
    offset: Annotated[Count, Meta(description="Where the region starts in that object.")] = 0


class SharedMemory:
    """The HTTP routes. With no region in the path, they are about all regions."""

    def __init__(self, context: Context) -> None:
        self._memory = context.client_memory

    async def status(self, region: FromPath[str] = "") -> list[RegionStatus]:
        return self._memory.status(region)

    async def register(self, request: HttpRequest, region: FromPath[str]) -> Response[bytes]:
        """Needs `--allow-client-shm`. The server never creates or removes the object."""
        body = await decode_body(request, RegisterRequest, "shared memory")
        self._memory.register(RegionStatus(region, body.key, body.offset, body.byte_size))
        return Response(b"")

    async def unregister(self, region: FromPath[str] = "") -> Response[bytes]:
        """Requests that already use a region finish with it."""
        self._memory.unregister(region)
        return Response(b"")
