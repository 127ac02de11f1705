import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secure_fed.protocols import prg
from secure_fed.protocols.checked_totals import TaggedVector
from secure_fed.protocols.fixed_point import BLOCK, Contribution, Layout, Segment
from secure_fed.protocols.masked import keystream
from secure_fed.protocols.masked.keystream import Mask, apply_masks, masked
from tests.protocols.parties import Parties

KEY, STRETCH = bytes(range(32)), 2**20


def by_hand(first, end):
    """The keystream of the words from `first` to `end`, from the bare block cipher."""
    counters = np.zeros((-(-(end - first) // 4), 4), ">u4")
    counters[:, 2], counters[:, 3] = first, 2 + np.arange(len(counters))
    cipher = Cipher(algorithms.AES(KEY), modes.ECB()).encryptor()  # noqa: S305
    return cipher.update(counters.tobytes())[: 4 * (end - first)]


@pytest.mark.parametrize("mode", prg.MODES, ids=["CTR", "GCM"])
@pytest.mark.parametrize("cores", [1, 2, 64])
@pytest.mark.parametrize("narrow", [0, STRETCH + 3 * BLOCK + 4])
def test_a_mask_is_the_same_in_either_mode_on_any_cores_and_repeats_no_counter(
    monkeypatch, mode, cores, narrow
):
    monkeypatch.setattr(keystream, "_cores", lambda: cores)
    monkeypatch.setattr(prg, "_faster_mode", lambda: mode)
    words = np.zeros(3 * STRETCH + BLOCK + 3, np.uint32)
    apply_masks(words, [Mask(KEY)], narrow=narrow)
    edges = [0, STRETCH, narrow, narrow + STRETCH] if narrow else [n * STRETCH for n in range(4)]
    assert words.tobytes() == b"".join(map(by_hand, edges, [*edges[1:], len(words)]))


@pytest.mark.parametrize("mode", prg.MODES, ids=["CTR", "GCM"])
@pytest.mark.parametrize("size", [0, 1, 17, 4099])
def test_a_short_keystream_is_the_same_in_either_mode(monkeypatch, mode, size):
    monkeypatch.setattr(prg, "_faster_mode", lambda: mode)
    assert prg.keystream(KEY, size) == by_hand(0, size)[:size]


@pytest.mark.parametrize("bits", [16, 32])
def test_threads_round_and_tag_a_vector_as_one_thread_does(monkeypatch, bits):
    monkeypatch.setattr(keystream, "_cores", lambda: 4)
    monkeypatch.setattr(keystream, "STRETCH", BLOCK)
    parties, values = Parties(), np.random.default_rng(0).uniform(-1, 1, 40 * BLOCK + 7)
    parties.layout = layout = Layout([Segment("x", values.shape, 1.0, bits)], len(parties.names))
    contribution = Contribution(layout, {"x": values})
    alone, together = (TaggedVector(KEY, parties.spec(), "a", contribution) for _ in range(2))
    assert bytes(masked(together, layout, [])) == alone.words().tobytes()
