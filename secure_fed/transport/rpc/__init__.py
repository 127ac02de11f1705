"""The transport of a deployment: gRPC with mutual TLS, on connections that the sites open."""

import os

# gRPC's core writes its own lines to stderr, which would break a JSON log.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
