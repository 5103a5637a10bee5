"""A grpc.aio server on uvloop that parses nothing and answers with fixed bytes: the least that grpc.aio can cost."""

import sys
from collections.abc import AsyncIterator

import grpc
import uvloop

REPLY = b"\n\x05empty"


async def infer(request: bytes, context: object) -> bytes:
    return REPLY


async def stream_infer(requests: AsyncIterator[bytes], context: object) -> AsyncIterator[bytes]:
    async for _ in requests:
        yield REPLY


async def serve(port: str) -> None:
    methods = {
        "ModelInfer": grpc.unary_unary_rpc_method_handler(infer),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(stream_infer),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
