"""Sites replay a coordinator whose arithmetic differs: on more threads, or without AVX-512."""

import os
import platform
import subprocess
import sys
from contextlib import ExitStack, closing
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.runner import Coordinator
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.protocols.wire import Packet, RunContext
from secure_fed.threat_models.federation import federation
from secure_fed.transport.base import MemoryTransport
from tests.clients.hostile import plan_of, rows_of
from tests.slow import slow_except

SITES, ROWS = "abc", 150
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it turns off x86 features")
OLDER_CPU = {
    "OMP_NUM_THREADS": "2",
    "OPENBLAS_NUM_THREADS": "2",
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
WIDE = {"rounds": 4, "model": {"name": "mlp", "width": 64}}
CASES = {
    "fedavg": WIDE | {"aggregation": {"bits": 16}},
    "copa": WIDE,
    "gala": WIDE,
    "fedsgd": WIDE,
    "centroids": {"rounds": 1},
    "glm": {},
    "cox": {},
    "statistics": {"rounds": 24},
}


def plan_for(variant):
    return plan_of(variant, SITES, rows=ROWS, **CASES[variant])


def coordinate(pipe):
    """The other machine's part. Each request and answer goes through the pipe."""

    def handler(site):
        return lambda request: pipe.send((site, bytes(request))) or Packet.parse(pipe.recv())

    while job := pipe.recv():
        variant, folder, raw = job
        plan, keys = (
            plan_for(variant),
            {n: Ed25519PrivateKey.from_private_bytes(k) for n, k in raw.items()},
        )
        context = RunContext(
            plan.digest, "attack", {n: key.public_key() for n, key in keys.items()}
        )
        target = rows_of("t", count=40).x if plan.declaration.needs_target else None
        (Path(folder) / COORDINATOR).mkdir()
        coordinator = Coordinator(
            Path(folder), plan, context, CoordinatorData(target, None, "none"), Monitor()
        )
        coordinator.run(
            keys[COORDINATOR], MemoryTransport({s: handler(s) for s in SITES}), durable=False
        )
        pipe.send((None, (torch.get_num_threads(), torch.backends.cpu.get_cpu_capability())))


@pytest.fixture(scope="module")
def other_machine():
    ours, theirs = Pipe()
    command = [sys.executable, "-m", "tests.e2e.test_other_machines", str(theirs.fileno())]
    with ExitStack() as stack:
        process = subprocess.Popen(command, env=os.environ | OLDER_CPU, pass_fds=[theirs.fileno()])
        stack.enter_context(process)
        stack.enter_context(closing(ours))
        theirs.close()
        yield ours
        ours.send(None)


@pytest.mark.parametrize("variant", slow_except(CASES, "glm"))
def test_replays_agree(other_machine, variant):
    plan, refusals = plan_for(variant), []
    with federation(
        plan, {site: rows_of(site, plan, ROWS) for site in SITES}, checking=True
    ) as made:
        raw = {name: key.private_bytes_raw() for name, key in made.keys.items()}
        other_machine.send((variant, str(made.folder), raw))
        while (request := other_machine.recv())[0]:
            answer = made.handlers[request[0]](Packet.parse(request[1]))
            refusals += [code for code in (b"inexact", b"bad-") if code in answer.envelope]
            other_machine.send(bytes(answer))
        assert request[1] == (2, "DEFAULT")
        assert all(
            site._state.signed_model and not site._state.early_end for site in made.sites.values()
        )
    assert refusals in (
        [],
        [b"inexact"] * len(SITES),
    )  # each site asks once for the coordinator's copy


if __name__ == "__main__":
    coordinate(Connection(int(sys.argv[1])))
