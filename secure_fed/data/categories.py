"""Match a column's cells with the categories that the study lists."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from secure_fed.data import cells, markers, synonyms
from secure_fed.study.keys.spelling import category_key, host_of, is_catch_all, normalise

MISSING, UNKNOWN = -1, -2
SHORT_CODE = 2  # up to this many digits, `01` and `1` are one code unless the study lists both
_TYPESET = str.maketrans("‘’“”‐–—−", "''\"\"----")


def typed(text: str) -> str:
    """Return the text with plain quotes and dashes in place of a word processor's."""
    return text.translate(_TYPESET)


class Categories:
    """Matches cells with one column's categories. The match depends on that cell alone.

    Args:
        column: The column's name.
        listed: The study's categories.
        missing: The study's further markers for a missing value.
        labels: The file's value labels, by normalised code.
        as_stored: Whether the study has `data.cells = "stored"`.
    """

    def __init__(
        self,
        column: str,
        listed: Sequence[str],
        missing: Collection[str],
        labels: Mapping[str, str],
        *,
        as_stored: bool,
    ) -> None:
        self._key = normalise if as_stored else category_key
        self._names = [host_of(category) for category in listed]
        self._places = {self._key(name): place for place, name in enumerate(self._names)}
        self.catch_all = next((n for n, each in enumerate(listed) if is_catch_all(each)), None)
        words = {code: self._key(word) for code, word in labels.items()}
        fits = sum(word in self._places for word in words.values())
        self._words = words if fits >= sum(code in self._places for code in words) else {}
        gaps = {
            marker
            for marker in cells.MISSING
            if as_stored or not markers.may_be_a_value(marker, self._names, column)
        } | set(map(normalise, missing))
        gaps |= {code for code, word in labels.items() if normalise(word) in gaps}
        known = self._places | dict.fromkeys(gaps, MISSING)
        self._typed = {typed(key): place for key, place in known.items()}
        self._synonyms = {} if as_stored else self._other_spellings()
        self._unpadded = {} if as_stored else self._by_number()

    def _other_spellings(self) -> dict[str, int]:
        answers = {key: place for key, place in self._places.items() if synonyms.is_answer(key)}
        has_codes = any(cells.number(key) is not None for key in self._places.keys() - answers)
        pair = synonyms.pair_of(answers) if len(answers) == 2 and not has_codes else None
        sides = ((side, answers[key]) for side in pair or () for key in answers if key in side)
        return {word: place for side, place in sides for word in side}

    def _by_number(self) -> dict[str, int]:
        copies = Counter(map(normalise, self._places))
        return {normalise(k): n for k, n in self._places.items() if copies[normalise(k)] == 1}

    def place(self, text: str) -> int:
        """Return the cell's index among the categories, or `MISSING` or `UNKNOWN`."""
        key, plain = self._key(text), normalise(text)
        if (found := self._as_listed(key, plain)) is not None:
            return found
        if len(plain) <= SHORT_CODE and plain in self._unpadded:
            return self._unpadded[plain]
        if plain in self._typed and self._typed[plain] == MISSING:
            return MISSING
        return self._synonyms.get(normalise(self._words.get(plain, plain)), UNKNOWN)

    def _as_listed(self, key: str, plain: str) -> int | None:
        return self._places.get(self._words.get(plain, key), self._typed.get(typed(key)))

    def doubt(self, texts: Collection[str]) -> tuple[str, str] | None:
        """Return a cell that the others show to be misread, with the complaint, or None."""
        keys = {self._key(text): text for text in texts}
        unlisted = {k: t for k, t in keys.items() if self._as_listed(k, normalise(t)) is None}
        for key, text in unlisted.items():
            if key in self._synonyms and (rival := unlisted.get(synonyms.RIVALS.get(key, "\0"))):
                return rival, (
                    f"stands beside {text!r}, so this file codes the column in another way than "
                    "the study does; write the study's categories in it"
                )
            place = self._unpadded.get(normalise(text))
            is_long = place is not None and len(normalise(text)) > SHORT_CODE
            if is_long and self._key(name := self._names[place or 0]) not in keys:
                return text, (
                    f"differs from the category {name!r} only in leading zeros, which a "
                    "spreadsheet may have dropped; save the codes as text, as the study has them"
                )
        return None
