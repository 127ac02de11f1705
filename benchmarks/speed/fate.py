"""One masked sum with the Rust helpers of FATE. It runs in FATE's own venv.

The calls are those of FATE's `SecureAggregatorClient` and `SecureAggregatorServer`: a key for each
peer, a keystream for each peer, and the addition. Nothing is serialised, which favours FATE. The
helpers take only float64, so each site first converts the float32 values that all sums start from.
"""

import json
import sys

import numpy as np
from fate_utils.secure_aggregation_helper import DiffieHellman, MixAggregate, RandomMix
from meter import Meter, vectors


def measure(sites, values):
    inputs = vectors(sites, values)
    meter, aggregate = Meter(), MixAggregate()
    with meter.site("keys"):
        keys = {(a, b): DiffieHellman() for a in range(sites) for b in range(sites) if a != b}
        public = {pair: bytes(key.get_public_key()) for pair, key in keys.items()}
    meter.bytes_up = meter.bytes_down = sum(map(len, public.values()))
    for site, vector in enumerate(inputs):
        with meter.site("keys"):
            peers = (peer for peer in range(sites) if peer != site)
            seeds = {peer: keys[site, peer].diffie_hellman(public[peer, site]) for peer in peers}
        with meter.site("upload"):
            upload = RandomMix(seeds, site).mix([vector.astype(np.float64)], None)
        meter.upload = sum(half.nbytes for half in upload[0])
        meter.bytes_up += meter.upload
        aggregate.aggregate(upload)
    [total] = aggregate.finalize(None)
    measured = meter.result(sites, values)
    np.testing.assert_allclose(total, sum(inputs), atol=1e-4)
    return measured


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), int(sys.argv[2]))))
