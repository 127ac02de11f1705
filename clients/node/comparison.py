"""Compare a proposed study with the earlier ones on the same data set."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.items import ACTIVE, Item, StudySettings, settings_in
from secure_fed.text import printable

_MOST_COMPARED = 30
_FIRST = ("method", "privacy", "sites", "aggregation", "data")  # these matter most to an officer


class Difference(NamedTuple):
    """One key of a study, with its value in the earlier study and in this one."""

    key: str
    before: str
    now: str


class NearRepeat(NamedTuple):
    """Another exact analysis whose sums could be subtracted from this one's."""

    other: Item
    risk: str


class StudyComparison(NamedTuple):
    """The closest earlier study, how this one differs from it, and any that it nearly repeats."""

    closest: Item | None
    differences: list[Difference]
    near_repeats: list[NearRepeat]


def compare(inbox: Inbox, item: Item) -> StudyComparison:
    """Compare a checked study with the others that this site has had on its data set."""
    if item.outline is None or item.is_spare:
        return StudyComparison(None, [], [])
    own = _settings(inbox, item).keys
    earlier = [other for other in _others(inbox, item) if other.received < item.received]
    found = [
        (other, list(_differences(_settings(inbox, other).keys, own, "")))
        for other in earlier[:_MOST_COMPARED]
    ]
    closest, differences = min(found, key=lambda pair: len(pair[1])) if found else (None, [])
    return StudyComparison(closest, differences, near_repeats(inbox, item))


def near_repeats(inbox: Inbox, item: Item) -> list[NearRepeat]:
    """List the analyses without DP, run or still open, that share most of this one's columns."""
    if not _is_exact(item) or item.is_spare:
        return []
    own, found = _settings(inbox, item), []
    for other in _others(inbox, item):
        if _is_exact(other) and (other.began or other.state in ACTIVE):
            theirs = _settings(inbox, other)
            shared = set(own.columns) & set(theirs.columns)
            if shared and 2 * len(shared) >= min(len(own.columns), len(theirs.columns)):
                found.append(NearRepeat(other, _risk(item, other)))
    return found


def _risk(item: Item, other: Item) -> str:
    if item.digest == other.digest:
        return (
            "It is the very same analysis. If any site's file has changed in between, subtracting "
            "the two shows the patients who were added or removed."
        )
    if apart := sorted(set(item.sites) ^ set(other.sites)):
        return (
            f"Only one of the two includes {', '.join(apart)}. Subtracting them can show what "
            f"{'that site holds' if len(apart) == 1 else 'those sites hold'}."
        )
    return (
        "Both read much the same columns at the same sites. If one counts a few patients that "
        "the other leaves out, subtracting them can show those patients' values."
    )


def _is_exact(item: Item) -> bool:
    return bool(item.outline and item.outline.is_analysis and item.outline.epsilon is None)


def _others(inbox: Inbox, item: Item) -> Iterator[Item]:
    for other in inbox.store.latest():
        if other.id != item.id and other.dataset == item.dataset:
            yield from [other] * bool(other.outline and not other.is_spare)


def _settings(inbox: Inbox, item: Item) -> StudySettings:
    return settings_in(inbox.keys.folder_of(item.id))


def _differences(
    before: Mapping[str, Any], now: Mapping[str, Any], section: str
) -> Iterator[Difference]:
    def rank(key: str) -> tuple[int, str]:
        return (*_FIRST, key).index(key), key

    for key in sorted(before.keys() | now.keys(), key=rank):
        old, new = _by_name(before.get(key)), _by_name(now.get(key))
        if old == new or f"{section}{key}" == "purpose":
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{section}{key}.")
        elif key == "card":
            yield Difference(_shown(f"{section}{key}"), "an earlier key", "a new key")
        else:
            yield Difference(_shown(f"{section}{key}"), _shown(old), _shown(new))


def _by_name(value: Any) -> Any:
    """Key a list of named sections, such as `[[analyses]]`, so that each is compared by itself."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        return {str(each.get("name", place)): each for place, each in enumerate(value)}
    return value


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        stated = {
            key: each for key, each in value.items() if key != "card" and each not in ([], {})
        }
        text = "; ".join(
            f"{key} {_shown(each)}" for key, each in stated.items() if each is not False
        )
    elif isinstance(value, list):
        text = ", ".join(map(_shown, value)) or "none"
    elif value is None or isinstance(value, bool):
        text = {None: "not set", True: "yes", False: "no"}[value]
    else:
        text = f"{value:.10g}" if isinstance(value, float) else printable(str(value))
    return text if len(text) <= 300 else f"{text[:299]}…"
