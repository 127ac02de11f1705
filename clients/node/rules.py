"""Rules, by which a node approves a study without a person.

Whatever a rule says, it can approve only a study that
- has DP, since exact analyses can be subtracted from one another;
- is on a capped data set, and fits what is left of its budget;
- runs no code from outside secure-fed, whose DP would rest on that code;
- reads the data set in a way that the site has already accepted.

The last is needed because reading can fail. An analyst who could choose the categories of a column
of record numbers would learn, from whether the site turns up, if one patient is there. A rule never
looks at the rows, nor waits for the data check. If a run that a rule approved fails here, the rules
of that data set pause until a person has approved another study on it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.items import Item, settings_in
from secure_fed.clients.node.keys import Rule
from secure_fed.errors import InputError
from secure_fed.study.study import Study

# These keys of [data] cannot ask a file anything about its rows that the other keys do not.
_FREE = {"columns", "scaled", "reviewed", "prevalence", "image_size", "channels"}
_FREE_IN_A_COLUMN = {"centre", "scale"}

DataKeys = Mapping[str, Any]


class Rules:
    """A node's rules. Making one reads the studies that describe its data sets."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._described = {
            name: Study.load(dataset.described_by).compiled.used_keys["data"]
            for name, dataset in inbox.keys.datasets.items()
            if dataset.described_by
        }

    def apply(self, item: Item) -> None:
        """Approve a waiting study, within `Inbox.changing`, or note why no rule does."""
        rules = [rule for rule in self._inbox.keys.rules if item.dataset in rule.datasets]
        if item.state != "waiting" or not (item.outline and rules):
            return
        objections = [next(self._objections(rule, item), "") for rule in rules]
        if all(objections):
            item.note = f"no rule approves it, since {objections[0]}"
            return
        try:
            self._inbox.grant(item, f"the rule {rules[objections.index('')].name}")
            item.by_rule = True
        except InputError as error:
            item.note = f"no rule approves it, since {str(error).partition(';')[0]}"

    def _objections(self, rule: Rule, item: Item) -> Iterator[str]:
        outline = item.outline
        assert outline is not None
        if outline.epsilon is None:
            yield "it has no differential privacy"
        elif outline.epsilon > rule.max_epsilon:
            yield f"its ε of {outline.epsilon:g} is above the rule's {rule.max_epsilon:g}"
        if item.dataset not in self._inbox.budget.caps():
            yield f"the data set {item.dataset} has no cap on its budget"
        if outline.runs_outside_code:
            yield "it runs code from outside secure-fed"
        if rule.analysts is not None and item.author not in rule.analysts:
            yield f"the rule does not list its author, {item.author}"
        if rule.methods is not None and outline.method not in rule.methods:
            yield f"the rule does not list the method {outline.method}"
        earlier = [other for other in self._inbox.store.latest() if other.dataset == item.dataset]
        accepted = [
            other
            for other in earlier
            if other.by_person and other.outline and not other.by_rule
            if other.state in ("approved", "running", "finished", "incomplete", "closed")
        ]
        last_look = max((other.decided_at for other in accepted), default=0)
        for other in earlier:
            if other.by_rule and other.has_failed and other.decided_at > last_look:
                yield f"the run of {other.short} failed here, which paused this data set's rules"
        known = [self._data_keys(other) for other in accepted]
        known += [self._described[item.dataset]] if item.dataset in self._described else []
        if not known:
            yield "a person must approve the first study on a data set"
        if new := new_reading(self._data_keys(item), known):
            yield f"nobody here has yet approved a study that reads {new} as this one does"
        asked = {each for other in accepted for each in _selections(self._keys(other))}
        for selection in sorted(set(_selections(self._keys(item))) - asked):
            yield f"nobody here has yet approved a study that selects rows by {selection!r:.80}"

    def _keys(self, item: Item) -> DataKeys:
        return settings_in(self._inbox.keys.folder_of(item.id)).keys

    def _data_keys(self, item: Item) -> DataKeys:
        data: DataKeys = self._keys(item)["data"]
        return data


def _selections(keys: DataKeys) -> Iterator[str]:
    """Yield the expressions outside `[data]` that can decide whether a site's rows are refused.

    A cohort can have too few rows. A formula's outcome is checked against each patient's visits.
    """
    for part in (keys, *keys.get("analyses", ()), *keys.values()):
        if isinstance(part, Mapping) and part is not keys["data"]:
            if isinstance(where := part.get("where"), str):
                yield where
            if isinstance(formula := part.get("formula"), str) and keys["data"].get("patient"):
                yield formula.partition("~")[0].strip() or "~"


def new_reading(data: DataKeys, known: Sequence[DataKeys]) -> str:
    """Name what a `[data]` section reads unlike all the `known` ones, or return "" if nothing."""

    def without(keys: DataKeys, free: set[str]) -> DataKeys:
        return {key: value for key, value in keys.items() if key not in free}

    alike = [each for each in known if without(each, _FREE) == without(data, _FREE)]
    if not alike:
        return "the outcome and the patients of this data set"
    for name, column in data.get("columns", {}).items():
        others = (each["columns"][name] for each in alike if name in each.get("columns", {}))
        if without(column, _FREE_IN_A_COLUMN) not in (
            without(c, _FREE_IN_A_COLUMN) for c in others
        ):
            return f"the column {name!r:.60}"
    return ""
