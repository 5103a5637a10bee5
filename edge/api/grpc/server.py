"""The gRPC server."""

from edge.api.context import Context


class GrpcServer:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def listen(self, host: str, port: int) -> int:
        """Returns the port. Raises StartupError."""
        return port

    async def close(self, deadline: float) -> None:
        pass
