"""Refuse a column that some files hold as plain values, and another file in a form of its own."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from secure_fed.app.drafting.profile import Profile
from secure_fed.data import cells, dates
from secure_fed.errors import InputError

_SAMPLE = 200  # distinct cells of a file
_MANY = 12  # a column with this many different values is not a list of codes
OR_LEAVE_OUT = "or give --leave-out with the column's name"


def refuse_mismatch(column: Profile, names: Sequence[str], *, only_dates: bool = False) -> None:
    """Raise `InputError` if two files hold plain dates or numbers here, and one does not.

    Leaving the column out would hide that file's fault. `names` are those of the sites' files.
    """
    samples = [_sample(column, own) for own in column.by_file[: len(names)]]
    kinds: dict[str, tuple[Callable[[str], object], str]] = {
        "dates": (dates.readings, "write them like 2020-12-25"),
        "numbers": (cells.amount, "save them with no unit and no thousands separator"),
    }
    for kind, (is_one, fix) in islice(kinds.items(), 1 if only_dates else None):
        shares = [sum(bool(is_one(text)) for text in own) / max(1, len(own)) for own in samples]
        if sum(s == 1 and len(own) >= _MANY for s, own in zip(shares, samples, strict=True)) < 2:
            continue
        for name, own in zip(names, samples, strict=True):
            others = [text for text in own if not is_one(text) and any(map(str.isdigit, text))]
            if len(others) >= max(_MANY / 2, len(own) / 10):
                raise InputError(
                    f"{name}, column {column.name!r} has cells such as {others[0]!r:.60} where "
                    f"other files have plain {kind}; {fix}, {OR_LEAVE_OUT}"
                )
        return


def _sample(column: Profile, own: Iterable[str]) -> list[str]:
    texts = (text for text in own if text not in column.gaps and not cells.is_gap_word(text))
    return list(islice(texts, _SAMPLE))
