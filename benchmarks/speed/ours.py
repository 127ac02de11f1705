"""One measurement, in a process of its own so that its peak memory is its own."""

import hashlib
import json
import sys
import time

import numpy as np
import tenseal
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from benchmarks.speed.meter import Meter, vectors
from secure_fed.protocols.fixed_point import BLOCK, Contribution, Layout, Segment
from secure_fed.protocols.messages import Phase
from secure_fed.protocols.prg import generator
from secure_fed.protocols.transitions import PHASE_OF
from secure_fed.protocols.wire import decode
from secure_fed.transport.local import LocalSum


def whole_sum(kind, sites, values, dropouts):
    """`kind` is a back end, and then any of "16 bits", "all needed" and "later", after commas."""
    backend, *options = kind.split(", ")
    inputs = {f"site{n:03}": vector for n, vector in enumerate(vectors(sites, values))}
    leaves = dict.fromkeys(list(inputs)[:dropouts], Phase.MASKED_INPUT)
    bits, is_later = 16 if "16 bits" in options else 32, "later" in options
    threshold = sites if "all needed" in options else max(3, 2 * sites // 3 + 1)
    layout, meter = Layout([Segment("x", (values,), 1.0, bits)], sites), Meter()
    with meter.site("bounds"):
        contributions = {name: Contribution(layout, {"x": x}) for name, x in inputs.items()}
    with meter.site("keys"):
        local = LocalSum(contributions, backend, threshold, leaves)

    def metered(handler):
        def handle(request):
            started = time.process_time()
            answer = handler(request)
            seconds = time.process_time() - started
            phase = answer and PHASE_OF.get(type(decode(answer.envelope)[1].body), "secret")
            meter.stages[phase or "left"] += seconds
            meter.bytes_down += request.size
            meter.bytes_up += answer.size if answer else 0
            if phase is Phase.MASKED_INPUT:
                meter.upload = answer.size
            return answer

        return handle

    def check(spec, total):
        with meter.site("check"):
            LocalSum.check(local, spec, total)

    local.handlers = {name: metered(handler) for name, handler in local.handlers.items()}
    local.check = check
    if is_later:
        local.run(last=False)
        meter = Meter()
        with meter.site("bounds"):
            for x in inputs.values():
                Contribution(layout, {"x": x})
    total = local.run(last=not is_later).values["x"]
    measured = meter.result(sites, values)
    for name in inputs.keys() - leaves.keys():
        total -= inputs[name]
    assert np.abs(total).max() < 1.01 * sites**2 / 2 ** (bits - 1)
    return measured


def floor(sites, values, *, with_checks):
    """Each site's keystream for each peer, at 32 bits, and nothing else. They stay in cache.

    `with_checks` adds the other primitives of a first sum: a signature check and a key agreement
    for each peer, and SHA-256 of each upload at its site and at the coordinator.
    """
    zeros, scratch, size = memoryview(bytes(4 * BLOCK)), bytearray(4 * BLOCK + 16), 4 * values
    pieces = [zeros[: size - start] for start in range(0, size, len(zeros))]
    signer, own = Ed25519PrivateKey.generate(), X25519PrivateKey.generate()
    verifier, public = signer.public_key(), X25519PrivateKey.generate().public_key()
    key = public.public_bytes_raw()
    signature = signer.sign(key)

    def hash_an_upload():
        digest = hashlib.sha256()
        for piece in pieces if with_checks else ():
            digest.update(piece)

    generator(key)  # its one choice of a mode is no part of the floor
    meter = Meter()
    for _ in range(sites):
        with meter.site("upload"):
            for _ in range(sites - 1):
                if with_checks:
                    verifier.verify(signature, key)
                    own.exchange(public)
                generate = generator(key).update_into
                for piece in pieces:
                    generate(piece, scratch)
            hash_an_upload()
        hash_an_upload()
    return meter.result(sites, values)


def flare(sites, values):
    """`ckks_vector` at N = 8192, primes of [60, 40, 40] bits and scale 2⁴⁰."""
    inputs, slots = vectors(sites, values), 4096
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 40], n_threads=1
    )
    context.global_scale = 2**40
    meter, total = Meter(), None
    for x in inputs:
        with meter.site("upload"):
            parts = (x[start : start + slots] for start in range(0, values, slots))
            upload = [tenseal.ckks_vector(context, part).serialize() for part in parts]
        meter.upload = sum(map(len, upload))
        meter.bytes_up += meter.upload
        terms = [tenseal.ckks_vector_from(context, part) for part in upload]
        total = terms if total is None else [a.add_(b) for a, b in zip(total, terms, strict=True)]
    summed = [part.serialize() for part in total]
    meter.bytes_down = sum(map(len, summed))
    with meter.site("open"):
        opened = np.concatenate([tenseal.ckks_vector_from(context, p).decrypt() for p in summed])
    measured = meter.result(sites, values)
    np.testing.assert_allclose(opened, sum(inputs), atol=1e-4)
    return measured


if __name__ == "__main__":
    kind, (sites_, values_, dropouts_) = sys.argv[1], map(int, sys.argv[2:])
    if kind == "flare":
        print(json.dumps(flare(sites_, values_)))
    elif kind in ("floor", "primitives"):
        print(json.dumps(floor(sites_, values_, with_checks=kind == "primitives")))
    else:
        print(json.dumps(whole_sum(kind, sites_, values_, dropouts_)))
