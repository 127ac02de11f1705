"""One bad site, over the real transport."""

from contextlib import closing
from functools import partial

import pytest

from secure_fed.protocols.messages import Keys
from secure_fed.protocols.wire import MAX_ENVELOPE
from tests.protocols import faulty as bad
from tests.transport.network import Network, local_sum

# It fits in an envelope by itself, and would overflow the one that relays it.
_FILLING = partial(bad.padded_packet, repeats=(MAX_ENVELOPE - 500) // 40)


@pytest.mark.parametrize(
    ("habit", "survivors"),
    [(bad.on(Keys, lambda body, data: _FILLING), "abc"), (bad.junk_shares("a"), "abcd")],
    ids=["padded keys", "a complaint, after which the same shares come again"],
)
def test_the_honest_sites_stay_and_the_sum_opens(tmp_path, habit, survivors):
    local = local_sum(10)
    spoilt = bad.faulty(local.handlers["d"], local._context, "d", local._keys["d"], habit)
    with closing(Network(tmp_path)) as network:
        network.join(local.handlers | {"d": spoilt})
        assert local.run(network.server).survivors == tuple(survivors)
        assert network.server.absent() == []
