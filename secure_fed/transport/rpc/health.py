"""The standard gRPC health service, open only to the parties that the study pins."""

import asyncio

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2

from secure_fed.transport.rpc.admission import Admission, Context
from secure_fed.transport.rpc.frames import SERVICE
from secure_fed.transport.rpc.stream import HungUpError, read_frame


async def health_handler(admission: Admission, seconds: float) -> grpc.GenericRpcHandler:
    """Build the health service, with its methods as streams, which look the same on the wire.

    gRPC would wait for a unary request, with no time limit, before it let us see the caller.
    """
    servicer = health.aio.HealthServicer()
    await servicer.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)

    async def request_of(context: Context) -> health_pb2.HealthCheckRequest:
        name = await admission.admit(context)
        try:
            async with asyncio.timeout(seconds):
                return health_pb2.HealthCheckRequest.FromString(await read_frame(context))
        except (TimeoutError, HungUpError, DecodeError):
            reason = "its health check has no valid request"
            await admission.refuse(context, name, grpc.StatusCode.INVALID_ARGUMENT, reason)

    async def check(_: object, context: Context) -> None:
        await context.write(await servicer.Check(await request_of(context), context))

    async def watch(_: object, context: Context) -> None:
        await servicer.Watch(await request_of(context), context)

    encode = health_pb2.HealthCheckResponse.SerializeToString
    return grpc.method_handlers_generic_handler(
        health.SERVICE_NAME,
        {
            name: grpc.stream_stream_rpc_method_handler(method, response_serializer=encode)
            for name, method in (("Check", check), ("Watch", watch))
        },
    )
