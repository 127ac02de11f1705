"""A server and its clients in one process."""

import numpy as np

from secure_fed.aggregation import Client, Roster, Server, SigningKey

LIKE = np.zeros(5)


class Run:
    """With a `folder`, every client is made anew from its saved state for each message."""

    def __init__(self, names="abcd", threshold=None, folder=None, **options):
        self.names, self.folder, self.options = names, folder, options
        self.keys = {name: SigningKey.generate() for name in (*names, "server")}
        public = {name: self.keys[name].public for name in names}
        self.roster = Roster("run", self.keys["server"].public, public, threshold)
        self.server = Server(self.roster, self.keys["server"])
        self.clients = {name: self.client(name) for name in names}
        self.values = {name: np.full(5, (n + 1) / 16) for n, name in enumerate(names)}
        self.number, self.trips = 0, 0

    def client(self, name, state=b""):
        record = self.folder and self.folder / name
        return Client(
            self.roster, name, self.keys[name], record=record, state=state, **self.options
        )

    def respond(self, name, request):
        if self.folder:
            self.clients[name] = self.client(name, self.clients[name].save())
        return self.clients[name].respond(request, self.values[name])

    def start(self, like=LIKE, bound=1.0, **options):
        self.number += 1
        return self.server.start(self.number, like, bound, **options)

    def finish(self, sum_, leaves=None, requests=None):
        """`leaves` maps a client to the first trip that it does not answer."""
        self.trips = 0
        while requests := requests or sum_.requests():
            self.trips += 1
            for name, request in requests.items():
                if self.trips < (leaves or {}).get(name, 99):
                    sum_.receive(name, self.respond(name, request))
            requests = None
        return sum_.result()

    def sum(self, leaves=None, **options):
        return self.finish(self.start(**options), leaves)

    def until_upload(self, **options):
        sum_ = self.start(**options)
        while (requests := sum_.requests()) and not sum_.wants_values:
            for name, request in requests.items():
                sum_.receive(name, self.respond(name, request))
        return sum_, requests

    def is_exact(self, result):
        true = sum(self.values[name] for name in result.clients)
        return np.abs(result.total - true).max() < 1e-7
