"""What a site remembers of its rows between messages. It is stored encrypted, with each answer."""

import msgspec
from msgspec import Struct

from secure_fed.arrays import Named
from secure_fed.clients.run_store import RunStore
from secure_fed.learning.tensor_files import pack, unpack
from secure_fed.protocols.repeats import KeptVector


class _StoredMemory(Struct, array_like=True):
    kept: bytes
    draft: bytes
    vector: KeptVector | None
    secret: bytes = b""
    own_states: dict[bytes, bytes] = {}


class SiteMemory:
    """The method's tensors, and the vector of the latest sum.

    Attributes:
        kept: The method's memory, as the history leaves it.
        draft: The memory as the last step left it. It is kept only once the history has that step.
        secret: The sites' common secret, once the site has it.
        own_states: The site's replays of the coordinator's state, where their last digits differ.
    """

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self.kept: Named = {}
        self.draft: Named = {}
        self._vector: KeptVector | None = None
        self.secret, self.own_states = b"", dict[bytes, bytes]()
        if saved := store.memory():
            stored = msgspec.msgpack.decode(saved, type=_StoredMemory)
            self.kept = unpack(stored.kept, tensors=store.plan.uses_torch)
            self.draft = unpack(stored.draft, tensors=store.plan.uses_torch)
            self._vector = stored.vector
            self.secret, self.own_states = stored.secret, stored.own_states

    def keep_secret(self, secret: bytes) -> None:
        """Have the next answer store the common secret, if it is new."""
        if secret != self.secret:
            self.secret = secret
            self._store.keep_memory(self._encoded)

    def replace(self, kept: Named, draft: Named) -> None:
        """Take a new step's tensors, and erase the vector of the step before."""
        self.kept, self.draft, self._vector = kept, draft, None
        self._store.keep_memory(self._encoded)

    def keep_vector(self, vector: KeptVector) -> None:
        """Keep this step's vector, so that its sum can be repeated."""
        self._vector = vector
        self._store.keep_memory(self._encoded)

    def kept_vector(self) -> KeptVector | None:
        """Return the latest step's vector, unless the site sat that step out."""
        return self._vector

    def _encoded(self) -> bytes:
        if not (self.kept or self.draft or self._vector or self.secret):
            return b""
        return msgspec.msgpack.encode(
            _StoredMemory(
                pack(self.kept), pack(self.draft), self._vector, self.secret, self.own_states
            )
        )
