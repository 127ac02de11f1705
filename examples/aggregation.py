"""A weighted mean over four processes, in which the server sees no client's values or weight."""

import multiprocessing
import tempfile
from pathlib import Path

import numpy as np

from secure_fed.aggregation import Client, Roster, Server, SigningKey, Weighted

ROWS = {"north": 1200, "south": 300, "east": 4500}


def client(name, pipe, folder):
    key = SigningKey.generate()
    pipe.send(key.public)
    # In real use the roster comes by a way that the server does not control.
    me = Client(pipe.recv(), name, key, record=Path(folder, name))
    update = {"weight": np.full((2, 3), len(name) / 10), "bias": np.full(2, -0.25)}
    while request := pipe.recv_bytes():
        pipe.send_bytes(me.respond(request, Weighted(update, ROWS[name])))


def main(folder):
    pipes, key = {}, SigningKey.generate()
    for name in ROWS:
        pipes[name], far_end = multiprocessing.Pipe()
        multiprocessing.Process(target=client, args=(name, far_end, folder), daemon=True).start()
    roster = Roster("example", key.public, {name: pipe.recv() for name, pipe in pipes.items()})
    for pipe in pipes.values():
        pipe.send(roster)
    server, model = Server(roster, key), {"weight": np.zeros((2, 3)), "bias": np.zeros(2)}
    for number in (1, 2, 3):
        sum_, trips = server.start(number, like=model, bound=1.0, max_weight=5000), 0
        while requests := sum_.requests():
            for name, request in requests.items():
                pipes[name].send_bytes(request)
            for name in requests:
                sum_.receive(name, pipes[name].recv_bytes())
            trips += 1
        result = sum_.result()
        mean = result.mean["weight"][0, 0]
        print(f"sum {number}: {result.weight:g} rows, mean {mean:.6f}, round trips {trips}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
