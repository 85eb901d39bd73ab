"""A gRPC server that only echoes a stream and takes OTLP exports. It prints its port."""

import grpc
import uvloop


async def echo(_, context):
    while (message := await context.read()) is not grpc.aio.EOF:
        await context.write(message)


async def accept(*_):
    return b""


class Anything(grpc.GenericRpcHandler):
    def service(self, details):
        if details.method == "/Echo":
            return grpc.stream_stream_rpc_method_handler(echo)
        return grpc.unary_unary_rpc_method_handler(accept)


async def main():
    server = grpc.aio.server(handlers=[Anything()])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


uvloop.run(main())
