"""A Flower node's `Client`, which clips, and keeps its limits across all the runs of a roster."""

from contextlib import AbstractContextManager
from pathlib import Path

import msgspec
from flwr.app import Context, Message

from secure_fed.aggregation import Call, Client, ProtocolError, Roster, SigningKey, StaleStateError
from secure_fed.aggregation.client import MAX_REFUSALS
from secure_fed.aggregation.errors import SERVER
from secure_fed.aggregation.record import ClientRecord
from secure_fed.aggregation.terms import SumTerms
from secure_fed.errors import InputError
from secure_fed.flower import records
from secure_fed.flower.records import KEY, FlowerTask
from secure_fed.protocols.derive import digest

REFUSALS_KEY = f"{KEY}-refusals"  # in a node's config


class NodeClient(Client):
    """The client that answers one Flower `message`, from which the sum's request was removed.

    Its keys and limits come from the node's own config, since the run's is the server's to choose.
    """

    def __init__(self, message: Message, context: Context) -> None:
        folder, limit = _settings(context)
        roster, key = Roster.load(folder / "roster.toml"), SigningKey.load(folder / "key.pem")
        name = next((name for name, public in roster.clients.items() if public == key.public), None)
        if name is None:
            raise InputError(f"{folder / 'roster.toml'} lacks this node's key; add {key.public}")
        run, record = records.for_run(roster, context.run_id), folder / "record"
        state = records.unwrapped(context.state) or b""
        try:
            super().__init__(run, name, key, record=record, state=state, clip=True)
        except StaleStateError:  # as after a crash. With no secrets, it waits for fresh keys.
            super().__init__(run, name, key, record=record, clip=True)
        self._record.erase_other_vectors()
        # The server can start Flower runs at will, so a run's own record would limit nothing.
        self.roster_record = ClientRecord(record, roster.fingerprint, name)
        self._message, self._run_config, self._max_refusals = message, context.run_config, limit

    def _admit(self, terms: SumTerms, call: Call) -> AbstractContextManager[None]:
        task = msgspec.msgpack.decode(call.broadcast, type=FlowerTask)
        kind, content = self._message.metadata.message_type, self._message.content
        if task.message != records.message_digest(kind, content):
            raise ProtocolError(SERVER, "the model or the config is not the one that it signed")
        if task.run_config != records.config_digest(self._run_config):
            raise ProtocolError(SERVER, "this node's run config is not the one that it signed")
        if len(content.array_records) > 1:
            raise ProtocolError(SERVER, "it sends several array records; send the model as one")
        category = kind.partition(".")[0]
        if not self.roster_record.pin(category, digest("task", terms.digest, task.weighted_by), 1):
            raise ProtocolError(
                SERVER,
                f"its arrays, metrics, bounds, bits or weights are not those of this roster's "
                f"first request to {category}; to change them, give `run` a new name in every "
                "party's roster.toml",
            )
        fix = f"mend the cause, and then raise {REFUSALS_KEY} in this node's --node-config"
        return self.roster_record.attempt(self._max_refusals, fix)


def _settings(context: Context) -> tuple[Path, int]:
    """Return the folder with the node's keys, and its limit on refusals."""
    if not isinstance(folder := context.node_config.get(KEY), str):
        raise InputError(f"""this node has no keys; start it with --node-config '{KEY}="DIR"'""")
    limit = context.node_config.get(REFUSALS_KEY, MAX_REFUSALS)
    if not (isinstance(limit, int) and limit > 0):
        raise InputError(f"{REFUSALS_KEY} is {limit!r}; give a whole number from 1")
    return Path(folder), limit
