"""How packets travel between the coordinator and the sites: in memory, or over gRPC."""
