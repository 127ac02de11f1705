"""What a study's statistics describe, and by which groups of rows."""

from secure_fed.plan.formula import range_of
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import normalise

MAX_GROUPS = 10


class Variables:
    """The variables to describe, in the sums' order: `numbers` with ranges, and `categories`.

    Beside the study's columns they have the time, and the label unless it forms the `groups`.
    """

    def __init__(self, data: Data) -> None:
        self.data, self.groups, label = data, [""], data.label or ""
        columns = {name: data.columns[name] for name in sorted(data.columns)}
        self.categories = {name: c.categories for name, c in columns.items() if c.categories}
        self.numbers = {name: range_of(c) for name, c in columns.items() if not c.categories}
        if data.label_range:
            self.numbers[label] = data.label_range[0], data.label_range[1]
        elif data.time:
            self.numbers[data.time] = 0.0, data.time_bins[-1]
            ended = {normalise(name) for name in (*data.positive_classes, *data.competing)}
            censored = [name for name in data.classes if normalise(name) not in ended]
            kinds = [censored or ["censored"], data.positive_classes, data.competing]
            self.groups = [" or ".join(names) for names in kinds if names]  # as `Rows.y` has them
        elif len(data.classes) <= MAX_GROUPS:
            self.groups = list(data.classes)
        else:
            self.categories[label] = data.classes

    @property
    def levels(self) -> int:
        """The number of categories, over all columns."""
        return sum(map(len, self.categories.values()))

    @property
    def headings(self) -> list[str]:
        """The headings of a table's columns: "" for all rows, then the groups' if several."""
        return ["", *(f"{self.data.label}={name}" for name in self.groups if len(self.groups) > 1)]
