"""Decide which of a label's values is the event, from their meaning and never from their order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from secure_fed.app.drafting.choice import Choice
from secure_fed.data import cells, synonyms
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import catch_all, category_key, listing, normalise

_EVENT = re.compile(
    r"yes|true|pos(itive)?|present|checked|event|cases?|dead|deaths?|died|deceased|expired|fatal"
    r"|dod|fail(ed|ure)|relapsed?|recurr\w+|progress\w+|readmi\w+|abnormal|malignant|ill|sick"
    r"|disease[ds]?|tumou?r|cancer|infected|parasiti[sz]ed|affected|unhealthy|detected"
    r"|tot|verstorben|gestorben|d[ée]c[ée]d[ée]e?|mort|fallecid[oa]|muert[oa]|overleden|krank"
)
_NO_EVENT = re.compile(
    r"false|neg(ative)?|absent|unchecked|none|controls?|alive|living|lived|surviv(ed|or|ors|ing)"
    r"|cens(or(ed)?)?|ned|awd|normal|benign|healthy|uninfected|unaffected|nonfatal"
    r"|lebt|lebend|vivante?|viv[oa]|levend|gesund|kontrolle"
)
# A good outcome is the event in some studies and its absence in others.
_EITHER = re.compile(r"success\w*|cured?|respon\w+|recover\w+|improved|remission|healed|pass(ed)?")
_NEGATED = re.compile(
    r"(?:no|not|non|without|never|did not|keine?|ohne) (.+)|no[nt]?(.{4,})|(.+) free"
)
_LEFT_THE_STUDY = re.compile(r"\b(lost|ltfu|withdr\w+|moved|emigrated|end of|ongoing|drop ?out)\b")
_CODE_FIRST = re.compile(r"^\d+ ?[:=.,)-] ?(?=[^\W\d])")  # as in `1:DECEASED`
_MARKS_CENSORING = re.compile(r"(.* )?(cnsr|censored|alive|living|survived|survivor)( .*)?")
_MAY_MARK_EITHER = re.compile(r"(.* )?(cens|censor|censoring|survival)")
_SYMBOLS = {"+": 1, "-": -1, "x": 1}


@dataclass(frozen=True)
class Events:
    """A survival outcome's values that mean the event, and those that mean a competing event."""

    positive: list[str]
    competing: list[str]


def event_last(classes: Sequence[str], name: str, choice: Choice) -> tuple[list[str], list[str]]:
    """Return the classes with the positive one second, and a remark that says which it is.

    With more than two classes, none is positive unless `--event` sets one against all the others.
    `name` is what messages call the label.
    """
    if len(classes) > 2 and not choice.event and choice.method != "glm":
        return list(classes), []
    event = _named(choice.event, classes, name, "--event") if choice.event else _plain(classes)
    if choice.method == "statistics" and (len(classes) > 2 or not event):
        return list(classes), []  # its classes are only groups
    if len(event) != 1:
        raise InputError(
            f"{name} holds {listing(classes)}, and it is not plain which one is the event, or "
            "positive; give --event with that one value"
        )
    others = [each for each in classes if each not in event]
    other = others[0] if len(others) == 1 else catch_all()
    return [other, *event], [
        f"in {name}, {event[0]!r} is the event, or positive, against {other!r}"
    ]


def yes_of(values: Sequence[str], column: str, choice: Choice) -> list[str]:
    """Return the values that mean yes in one column of a multilabel study."""
    given = set(map(category_key, choice.event))
    found = [value for value in values if category_key(value) in given] or _plain(values)
    if not found:
        raise InputError(
            f"the label {column!r} holds {listing(values)}, and it is not plain which one means "
            "yes; give --event with that value"
        )
    return found


def events_of(values: Sequence[str], column: str, choice: Choice) -> Events:
    """Sort a survival study's values into the event, competing events and censoring."""
    name = f"the column {column!r}"
    is_inverted = _MARKS_CENSORING.fullmatch(_words(column)) is not None
    if choice.event:
        event = _named(choice.event, values, name, "--event")
    elif _MAY_MARK_EITHER.fullmatch(_words(column)) and all(map(synonyms.is_answer, values)):
        event = []
    elif is_inverted and (noes := [each for each in values if synonyms.as_flag(each) == 0]):
        event = noes
    else:
        event = _plain(values) or _only_event(values)
    if not event or len(event) == len(values):
        raise InputError(
            f"{name} holds {listing(values)}, and it is not plain which of them is the event; "
            "give --event with its value, and leave at least one other"
        )
    others = [value for value in values if value not in event]
    if choice.censored:
        censored = _named(choice.censored, others, f"{name}, beside the event,", "--censored")
    elif len(others) == 1 or is_inverted:
        censored = others
    elif not (censored := list(filter(_is_censoring, others))):
        raise InputError(
            f"{name} holds {listing(others)} beside the event, and it is not plain which of them "
            "mean censoring and which another kind of event; give --censored for each of the first"
        )
    return Events(event, [value for value in others if value not in censored])


def means_event(value: str) -> bool:
    """Return whether this value, taken alone, says that the event happened."""
    return _side(value) > 0


def _named(given: Sequence[str], values: Sequence[str], name: str, option: str) -> list[str]:
    """Return the values that the user named, as the files spell them."""
    found = []
    for text in given:
        flag = synonyms.as_flag(text)
        same = [value for value in values if category_key(value) == category_key(text)]
        if not same and flag is not None and synonyms.pair_of(list(map(normalise, values))):
            same = [value for value in values if synonyms.as_flag(value) == flag]
        if not same:
            raise InputError(
                f"{name} has no value {text!r}; give {option} one of {listing(values)}"
            )
        found += same
    return [value for value in values if value in found]


def _plain(values: Sequence[str]) -> list[str]:
    """Return the one of two values that clearly means the event, in a list; else an empty list."""
    if len(values) != 2:
        return []
    numbers = list(map(cells.number, values))
    if None not in numbers:  # 1 and 2 are yes and no as often as they are no and yes
        return [values[numbers.index(1)]] if set(numbers) in ({0, 1}, {-1, 1}) else []
    for value, other in (values, values[::-1]):
        if _negates(other) == _words(value) and _side(value) >= 0:
            return [value]
    if any(_EITHER.search(_words(value)) for value in values):
        return []
    first, second = map(_side, values)
    for value in values if not (first and second) else ():  # `stable disease` is not an event
        if _side(value) and not _negates(value) and not _side((_words(value) or value).split()[0]):
            return []
    return [] if first == second else [values[second > first]]


def _only_event(values: Sequence[str]) -> list[str]:
    """Return the one word that means the event, if all the other values clearly mean censoring."""
    events = [value for value in values if not _is_censoring(value)]
    is_plain = len(events) == 1 and means_event(events[0]) and cells.number(events[0]) is None
    return events if is_plain else []


def _is_censoring(value: str) -> bool:
    return _side(value) < 0 or _LEFT_THE_STUDY.search(_words(value)) is not None


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", _CODE_FIRST.sub("", normalise(text[:200]))))


def _negates(value: str) -> str | None:
    """Return what the value negates: `tumour` for `no tumour`, `non-tumour` and `tumour-free`."""
    match = _NEGATED.fullmatch(_words(value))
    return next(filter(None, match.groups())) if match else None


def _side(value: str) -> int:
    """Return 1 if the value says that the event happened, -1 if it says it did not, and else 0."""
    if normalise(value) in _SYMBOLS:
        return _SYMBOLS[normalise(value)]
    if (number := cells.number(value)) is not None:
        return {0: -1, 1: 1}.get(int(number), 0) if number.is_integer() else 0
    words = _words(value)
    if words != "f" and (flag := synonyms.as_flag(words)) is not None:
        return 1 if flag else -1
    if not (_EVENT.fullmatch(words) or _NO_EVENT.fullmatch(words)) and (denied := _negates(value)):
        is_joined = " " not in words  # `nodule` is not the negation of `dule`
        side = _side(denied)
        return -side if side else 0 if is_joined or _EITHER.search(denied) else -1
    signs = ((_EVENT.fullmatch(word), _NO_EVENT.fullmatch(word)) for word in words.split())
    return next((1 if yes else -1 for yes, no in signs if yes or no), 0)
