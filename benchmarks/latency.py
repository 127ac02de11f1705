"""A small study's sums over gRPC, through a relay on loopback that delays each round trip."""

import argparse
import asyncio
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.parties import Deployment
from benchmarks.studies import made_up_study
from secure_fed.protocols.messages import COORDINATOR

SITES = 4
FORMS = {
    "One round trip": {"aggregation.threshold": SITES},
    "Three round trips": {"aggregation.threshold": SITES - 1},
    "Five round trips, with `ckks`": {"aggregation.backend": "ckks"},
}


async def pass_on(source, sink, delay):
    """Each piece leaves `delay` after it came, however many are on their way."""
    waiting = asyncio.Queue()

    async def send():
        while (piece := await waiting.get())[1]:
            await asyncio.sleep(piece[0] - time.monotonic())
            sink.write(piece[1])
        sink.close()

    sending = asyncio.create_task(send())
    with suppress(OSError):
        while data := await source.read(2**16):
            waiting.put_nowait((time.monotonic() + delay, data))
    waiting.put_nowait((0, b""))
    await sending


@contextmanager
def relay(port, round_trip):
    """Yields its own port."""

    async def connect(near_in, near_out):
        try:
            far_in, far_out = await asyncio.open_connection("127.0.0.1", port)
        except OSError:  # the coordinator is not listening yet
            near_out.close()
            return
        ways = ((near_in, far_out), (far_in, near_out))
        await asyncio.gather(*(pass_on(*way, round_trip / 2) for way in ways))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(server.close)


def seconds_a_sum(keys, round_trip, rounds):
    """By the coordinator's clock, with the sites' training and every write to disk."""
    with tempfile.TemporaryDirectory() as folder:
        keys = keys | {"method": "fedavg", "rounds": rounds, "evaluation.holdout": 0.0}
        deployment = Deployment(made_up_study(Path(folder), SITES), keys | {"training.epochs": 1})
        deployment.start(COORDINATOR)
        deployment.await_event(COORDINATOR, "listening")
        with relay(int(deployment.address.rpartition(":")[2]), round_trip) as port:
            deployment.address = f"127.0.0.1:{port}"
            assert set(deployment.run(600).values()) == {0}
        sums = [step for step in deployment.metrics()["steps"] if step["is_sum"]]
    assert {step["survivors"] for step in sums} == {SITES}
    return [step["seconds"] for step in sums[1:]]  # the first agrees keys


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--milliseconds", type=float, default=100, help="added to a round trip")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    print("| Form | Median, s | Least, s |\n|---|---|---|")
    for form, keys in FORMS.items():
        seconds = seconds_a_sum(keys, arguments.milliseconds / 1000, arguments.rounds)
        print(f"| {form} | {statistics.median(seconds):.2f} | {min(seconds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
