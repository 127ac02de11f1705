"""Totals that a site can check: what it adds to its vector, and what it is shown afterwards.

A site's vector ends with its tests of small cells and its tag, which are masked and summed like the
rest. The coordinator then shows the sites

    the total's values ‖ the summed tag ‖ one bit for each tested cell ‖ the proof of those bits,

where the last two are absent from a sum without tests. The keys of both checks come from the sites'
common secret, the sum and its broadcast, and are the same in every attempt at that sum.
"""

import hmac
import secrets

import numpy as np

from secure_fed.protocols import cell_tests, tags
from secure_fed.protocols.backend import Sites, SumSpec
from secure_fed.protocols.cell_tests import Verdicts
from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import (
    TAG_WORDS,
    WORD,
    Contribution,
    Floats,
    Layout,
    Unsigned,
    Words,
    all_words,
    block_values,
    blocks,
)
from secure_fed.protocols.wire import Buffer

_PROOF = 32  # bytes


def _key_of(secret: bytes, spec: SumSpec) -> bytes:
    return derive_key(secret, "checks", spec.context.sum_id(spec.position.first), spec.broadcast)


class TaggedVector:
    """The `Vector` of one site's contribution, with its tests and its tag."""

    def __init__(self, secret: bytes, spec: SumSpec, site: str, contribution: Contribution) -> None:
        self._key, self._spec, self._site = _key_of(secret, spec), spec, site
        self._contribution, self._tagger = contribution, tags.Tagger(self._key, spec.layout)

    def quantise_into(self, block: Unsigned, start: int) -> None:
        self._contribution.quantise_into(block, start)
        self._tagger.add(block.view(f"<i{block.itemsize}"), start)

    def complete(self, words: Words) -> None:
        counts, cohort = self._contribution.counts, self._spec.tested_sites
        for test, place in self._spec.layout.tests_in(words):
            place += cell_tests.encode(self._key, test, counts[test.name], self._site, cohort)
        words[-TAG_WORDS:] += tags.as_words(self._tag())

    def words(self) -> Words:
        return all_words(self._spec.layout, self)

    def _tag(self) -> int:
        """Tag the integers as they were before any wrapped, since only those add up."""
        if self._contribution.is_void:  # a true tag would show which of the totals had wrapped
            return secrets.randbelow(tags.PRIME)
        tag = self._tagger.tag() + tags.pad_of(self._key, [self._site], self._spec.context.sites)
        if (lost := self._contribution.lost_in_wrapping()) is None:
            return tag
        layout, tagger = self._spec.layout, tags.Tagger(self._key, self._spec.layout)
        multiples = np.clip(lost / 2**16, -tags.LARGEST, tags.LARGEST)
        for cut in blocks(layout.tagged, layout.narrow):
            start, stop = (each + min(each, layout.narrow) for each in cut)
            tagger.add(multiples[start:stop], start)
        return tag + (tagger.tag() << 16)


class OpenedTotal:
    """The coordinator's reading of a sum's words.

    Attributes:
        values: Each segment's total. For a test it is 1 where the cell passed, and else 0.
    """

    def __init__(self, spec: SumSpec, survivors: Sites, words: Words) -> None:
        layout, self._words, self._tagged = spec.layout, words, spec.layout.tagged
        if set(spec.tested_sites) <= set(survivors):
            verdicts, proof = cell_tests.decode(layout.tests_in(words))
        else:  # the pads did not cancel, so no cell can be shown to pass
            verdicts = {test.name: np.zeros(test.size, bool) for test in layout.tests}
            proof = cell_tests.decode([])[1]
        self.values = _values(layout, words, verdicts)
        self._tests = b""
        if verdicts:
            self._tests = np.packbits(np.concatenate(list(verdicts.values()))).tobytes() + proof

    def shown(self) -> bytes:
        """Return what the sites are shown, for `check_total`."""
        words = self._words
        return b"".join((words[: self._tagged].data, words[-TAG_WORDS:].data, self._tests))


def shown_bytes(layout: Layout) -> int:
    """Return the length of what the sites are shown of a sum."""
    cells = sum(test.size for test in layout.tests)
    return 4 * (layout.tagged + TAG_WORDS) + (-(-cells // 8) + _PROOF) * bool(layout.tests)


def check_total(secret: bytes, spec: SumSpec, survivors: Sites, shown: Buffer) -> None:
    """Raise `ViolationError` unless `shown` is the total of exactly these sites' uploads."""
    layout, key = spec.layout, _key_of(secret, spec)
    if len(shown) != shown_bytes(layout):
        raise ViolationError(Code.BAD_TOTAL, "the total has the wrong length")
    words, tagger = np.frombuffer(shown, WORD, layout.tagged + TAG_WORDS), tags.Tagger(key, layout)
    for cut in blocks(layout.tagged, layout.narrow):
        block, start = block_values(words, layout.narrow, *cut)
        tagger.add(block.view(f"<i{block.itemsize}"), start)
    expected = tags.as_words(tagger.tag() + tags.pad_of(key, survivors, spec.context.sites))
    found = tags.as_words(tags.from_words(words[-TAG_WORDS:]))
    if not hmac.compare_digest(expected.tobytes(), found.tobytes()):
        raise ViolationError(Code.BAD_TOTAL, "the total is not the sum of the sites' uploads")
    if layout.tests:
        proof = cell_tests.proof_of(key, layout.tests, _verdicts(layout, shown))
        if not hmac.compare_digest(proof, bytes(shown[-_PROOF:])):
            raise ViolationError(Code.BAD_TOTAL, "a cell is said to pass a test that it failed")


def read_total(layout: Layout, shown: Buffer) -> dict[str, Floats]:
    """Return the `values` of a total that `check_total` has passed."""
    return _values(layout, np.frombuffer(shown, WORD, layout.tagged), _verdicts(layout, shown))


def _verdicts(layout: Layout, shown: Buffer) -> dict[str, Verdicts]:
    packed = np.frombuffer(shown[4 * (layout.tagged + TAG_WORDS) : -_PROOF], np.uint8)
    bits, verdicts = np.unpackbits(packed).astype(bool), {}
    for test in layout.tests:
        verdicts[test.name], bits = bits[: test.size], bits[test.size :]
    return verdicts


def _values(layout: Layout, words: Words, verdicts: dict[str, Verdicts]) -> dict[str, Floats]:
    passed = {t.name: verdicts[t.name].reshape(t.shape).astype(np.float64) for t in layout.tests}
    return layout.decode(words) | passed
