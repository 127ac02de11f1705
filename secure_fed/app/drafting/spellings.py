"""Find the cells of one column that are spelt differently and mean the same."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from secure_fed.app.drafting.cell_counts import CellCounts
from secure_fed.data import cells, synonyms
from secure_fed.data.categories import SHORT_CODE, typed
from secure_fed.data.formats.packed import PackedTexts, taken
from secure_fed.study.keys.spelling import category_key, normalise

_MOST_SPELLINGS = 500  # a column with more is not categorical


def is_padded(text: str) -> bool:
    """Return whether the text is a number with a leading zero, as `0389` is and `0.5` is not."""
    bare = text.lstrip()
    return bare[:1] == "0" and bare[1:2].isdigit() and category_key(text) != normalise(text)


def padded_among(texts: Sequence[str]) -> list[str]:
    """Return the texts that pass `is_padded`."""
    if isinstance(texts, PackedTexts):
        first, second = texts.codes[:, 0], texts.codes[:, 1]
        may_be_space = (first <= ord(" ")) | (first > ord("~"))
        may_be_padded = may_be_space | ((first == ord("0")) & (second >= ord("0")))
        texts = taken(texts, np.flatnonzero(may_be_padded))
    return list(filter(is_padded, texts))


def same_spellings(by_file: Sequence[CellCounts]) -> dict[str, str]:
    """Map each cell that is another spelling of a value to the one that the study will use."""
    if sum(map(len, by_file)) > _MOST_SPELLINGS * len(by_file):
        return {}
    texts = sum(map(Counter, by_file), Counter[str]())
    return _typeset(texts) | _short_codes(by_file) | _answers(texts)


def _typeset(texts: Counter[str]) -> dict[str, str]:
    """Map typographic spellings to plain ones: `40–60` to `40-60`, and `–` to `-` beside a `+`."""
    keys = set(map(normalise, texts))
    has_sign = any("+" in key for key in keys)
    plain = {text: typed(text) for text in texts if typed(text) != text}
    return {t: p for t, p in plain.items() if normalise(p) in keys or (has_sign and p == "-")}


def _short_codes(by_file: Sequence[CellCounts]) -> dict[str, str]:
    """Map `01` in one file to the `1` of another, unless some file has both."""
    spellings = defaultdict[str, dict[str, str]](dict)
    for own in by_file:
        short = [text for text in own if len(normalise(text)) <= SHORT_CODE]
        if len(set(map(category_key, short))) > len(set(map(normalise, short))):
            return {}
        for text in short:
            spellings[normalise(text)][text] = category_key(text)
    mixed = ((plain, own) for plain, own in spellings.items() if len(set(own.values())) > 1)
    return {text: plain for plain, own in mixed for text in own if is_padded(text)}


def _is_gap(text: str) -> bool:
    is_code = cells.looks_like_missing_code(cells.number(text) or 0) and normalise(text) != "-1"
    return is_code or cells.is_missing(text) or cells.is_gap_word(text)


def _answers(texts: Counter[str]) -> dict[str, str]:
    """Map `TRUE`, `yes` and `1` to one spelling, if the column holds only two answers."""

    keys = {text: normalise(text) for text, _ in texts.most_common() if not _is_gap(text)}
    pair = synonyms.pair_of(keys.values())
    if pair is None or len(set(keys.values())) == 2:
        return {}
    has_digits = bool({"0", "1"} & {*keys.values()})
    usual = [next(text for text, key in keys.items() if key in side) for side in pair]
    names = ["0", "1"] if has_digits else usual
    return {text: names[key in pair[1]] for text, key in keys.items()}
