"""The interface of a task: its keys, labels, head, loss, scores and wording."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from secure_fed.tasks.cells import Cells, ConfusionCells, WholeTable
from secure_fed.tasks.head import Head, LinearHead
from secure_fed.tasks.score_table import ScoreTable

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from secure_fed.data.labels import LabelCells
    from secure_fed.plan.terms import Terms
    from secure_fed.scores.sample import ScoreSheet
    from secure_fed.study.keys.data_keys import Data

UNLABELLED = -1  # in the place of a class's number
FEW_OUTSIDE = 9  # a drafted range may leave out so many patients at each end


class Task(ABC):
    """What a study predicts. An instance belongs to one study's `[data]` section.

    In its methods, `y` is a batch of labels as they were read, `outputs` is what the head gives
    for a batch, and `p` is what `predictions` gives. The head and its loss take tensors. Labels and
    scores are in NumPy, so that an analysis can use them without torch.
    """

    name: ClassVar[str]
    needed_keys: ClassVar[tuple[str, ...]] = ()  # of `[data]`
    optional_keys: ClassVar[tuple[str, ...]] = ()
    # The fields of `Scores` by which the rounds are followed, with the chief one first.
    headline: ClassVar[tuple[str, ...]]
    # Whether a label is the number of one class. Class folders, pseudo-labels, balanced classes
    # and adaptation to a target all need that.
    has_classes: ClassVar[bool] = False
    has_masks: ClassVar[bool] = False  # whether a label is a class for each pixel of an image
    rows_are: ClassVar[str] = "rows"  # as in "scored on 40 images"
    predicts_probabilities: ClassVar[bool] = True
    # The default rate for a head on frozen features. Momentum SGD is stable while the rate, times
    # the loss's curvature, times the features' squared length of 16, stays under 3.8.
    head_rate: ClassVar[float] = 0.1
    counts_each_row_once: ClassVar[bool] = False  # a row adds 1 to one cell of the score table
    table_has_counts: ClassVar[bool] = True
    unscorable: ClassVar[str] = "these rows' labels do not vary"  # why a chief score is missing
    telling_rows_are: ClassVar[str] = ""  # which rows `telling_rows` leaves out, after a comma

    def __init__(self, data: Data) -> None:
        """Set the values that suit a label of one number. A subclass then sets its own."""
        self.data = data
        self.outputs = 1  # the number of values that the head gives for one row
        self.output_names: Sequence[str] = ()  # the classes or labels that they stand for, if any
        self.label_shape: tuple[int, ...] = ()  # of one row
        self.has_threshold = False  # whether a row is called positive by its predicted risk
        self.expected_scores = self.headline  # a report points out any of these that is missing
        self.columns = ["prediction"]  # of `predict`'s file: for `calls`, then for `predictions`
        self.label_form = "one finite number"  # as in "give each row one finite number"
        self.title = self.name  # as in "this model is for 3 classes"
        self.outcome = f"the value of {data.label or 'the label'!r}"  # what the model predicts
        self.events_are = "with the event"  # as in "90 rows, 12 of them with the event"

    def conflicts(self) -> Iterator[str]:
        """Yield what is wrong with the task's own keys, each as a cause, a semicolon and a fix."""
        if (
            self.data.kind in ("table", "text")
            and "label" in self.optional_keys
            and self.data.label is None
        ):
            yield "data.label is missing; name the table's label column"

    # Labels

    def no_labels(self, rows: int) -> NDArray[Any]:
        """Return the labels of rows that have none."""
        return np.full((rows, *self.label_shape), np.nan)

    @abstractmethod
    def read_labels(self, cells: LabelCells) -> NDArray[Any]:
        """Return the labels of some rows of a table."""

    def lacks_label(self, y: NDArray[Any]) -> NDArray[Any]:
        """Return which rows count as unlabelled, given their labels as (rows, values)."""
        return np.asarray(np.isnan(y).any(1))

    def accepts(self, y: NDArray[Any]) -> bool:
        """Return whether labels from a Dataset or an array, as (rows, values), are all possible."""
        return True

    def label_warnings(self, y: NDArray[Any]) -> Iterator[str]:
        """Yield each sign that a network cannot learn a site's labels as the study has them."""
        yield from ()

    def check_learnable(self, labels: Sequence[NDArray[Any]]) -> None:  # noqa: B027
        """Raise `InputError` if a network can learn nothing from all the sites' labels."""

    @abstractmethod
    def made_up_labels(self, rows: int) -> Tensor:
        """Return labels on which a method can be tried without data."""

    # The head and its loss

    @property
    def head(self) -> Head:
        """The form of the head."""
        return LinearHead(self.outputs)

    def first_head(self, random: Tensor) -> Tensor:
        """Return the head from which training starts, given a random one."""
        return random

    @abstractmethod
    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the mean of the rows' losses, each of which depends on its own row alone."""

    def link(self, outputs: Tensor) -> Tensor:
        """Return what a finished model gives when it is called: by default, the logits."""
        return outputs

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """Return the numbers that `predict` writes and that are scored, as (rows, columns)."""

    def calls(self, p: NDArray[Any], threshold: float | None) -> list[list[str]]:
        """Return for each row the cells that `predict` writes before its numbers."""
        return [[] for _ in p]

    # Scores

    @abstractmethod
    def score_rows(
        self, sheet: ScoreSheet, p: NDArray[Any], y: NDArray[Any], threshold: float
    ) -> None:
        """Add to the sheet the exact scores of rows that are at hand."""

    @abstractmethod
    def score_table(self, terms: Terms) -> ScoreTable:
        """Return the table that the sites sum over held-out rows, from public values alone."""

    @abstractmethod
    def table_entries(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return for each row a one-hot line of the table, and the values that it adds there."""

    @abstractmethod
    def score_totals(self, sheet: ScoreSheet, table: ScoreTable, threshold: float) -> float:
        """Add to the sheet the scores that its summed table shows. Return the number of rows."""

    # Small cells, in the sums over held-out rows without DP

    @property
    def _counts_calls(self) -> bool:
        """Whether the score table is taken for a confusion matrix."""
        return self.counts_each_row_once and "accuracy" in self.headline

    @property
    def mean_scores(self) -> tuple[str, ...]:
        """The scores that are means over the rows, whose totals each round may send."""
        return ("accuracy",) if self._counts_calls else ()

    def mean_score_values(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> NDArray[Any]:
        """Return each row's part in each of the `mean_scores`, from 0 to 1, as (rows, scores)."""
        true, called = self.table_entries(table, p, y)
        return np.asarray((true * called).sum(1, keepdims=True))

    def cells(self, table: ScoreTable) -> Cells:
        """Return the rule by which the table's entries are tested, and merged if they are small."""
        lines, columns = table.shape
        is_confusion = self._counts_calls and lines == columns
        return ConfusionCells(lines) if is_confusion else WholeTable(lines * columns)

    def telling_rows(self, y: NDArray[Any]) -> NDArray[Any]:
        """Return which rows count towards the `privacy.min_cell` patients behind any total."""
        return np.ones(len(y), bool)


def log_odds(rate: float) -> float:
    """Return the logit of a probability."""
    return math.log(rate / (1 - rate))


def is_flag(values: NDArray[Any]) -> bool:
    """Return whether every value is 0, 1 or NaN."""
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def quoted(names: Sequence[str]) -> str:
    """Return the names in quotes, with commas between them."""
    return ", ".join(map(repr, names))
