"""On the PYTHONPATH of a coordinator, this appends every message that it receives, as it left TLS, to $TAP_FILE."""

import os
import sys
from functools import partial

if "fedge_coordinator" in sys.orig_argv:
    import grpc

    tap = os.open(os.environ["TAP_FILE"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def tapped(make_handler, behaviour, request_deserializer, response_serializer):
        def read(message):
            os.write(tap, message)
            return request_deserializer(message)

        return make_handler(behaviour, read, response_serializer)

    for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        name = f"{kind}_rpc_method_handler"
        setattr(grpc, name, partial(tapped, getattr(grpc, name)))
