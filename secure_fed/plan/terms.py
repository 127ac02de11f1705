"""A study's public values: `Recipe` has those that training needs, and `Terms` a method's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from secure_fed.plan.formula import Formula
from secure_fed.plan.members import Member
from secure_fed.plan.network import NetworkShapes
from secure_fed.plan.steps import EXTRACTOR, Release, Summand
from secure_fed.plan.view import AnalysisView
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import (
    Aggregation,
    Evaluation,
    ModelKeys,
    Privacy,
    SiteKeys,
    Target,
    Training,
)
from secure_fed.tasks import task_of
from secure_fed.tasks.base import Task


@dataclass(frozen=True)
class Recipe:
    """The settings for building and training a network. The last three are local to a party."""

    data: Data
    model: ModelKeys
    training: Training
    rounds: int
    seed: int
    device: str
    precision: str
    physical_batch_size: int

    @property
    def task(self) -> Task:
        """What the model predicts."""
        return task_of(self.data)

    @property
    def outputs(self) -> int:
        """The number of values that the head gives for a row, such as one for each class."""
        return self.task.outputs

    @property
    def trains_users_code(self) -> bool:
        """Whether the network or the augmentation is the user's own."""
        return bool(self.model.extractor or self.training.strong_view)


@dataclass(frozen=True)
class Terms(Recipe):
    """The study's public values, as a method sees them. They hold no data.

    The study's sections `data`, `model`, `training`, `sites`, `target`, `evaluation`, `aggregation`
    and `privacy` are attributes, and so are its keys `method`, `rounds` and `seed`.

    Attributes:
        options: The method's own section, as an instance of its `Options` class.
        network: The names and shapes of the extractor's tensors, and its number of features.
        shared_target_rows: The most target rows that go to the sites; 0 unless they are shared.
        formula: The regression that the method fits, if it fits one.
        view: What the study's `formula`, `where` and `weights` compile to, if it has any. `data`
            then describes the analysis's own table, and `source` the sites' files.
        members: The study's `[[analyses]]`, if it has any.
    """

    method: str
    options: Any
    sites: Mapping[str, SiteKeys]
    target: Target | None
    evaluation: Evaluation
    aggregation: Aggregation
    privacy: Privacy
    network: NetworkShapes
    shared_target_rows: int
    formula: Formula | None = field(default=None, kw_only=True)
    view: AnalysisView | None = field(default=None, kw_only=True)
    members: tuple[Member, ...] = field(default=(), kw_only=True, repr=False)
    study_data: Data | None = field(default=None, kw_only=True, repr=False)

    def through(self, view: AnalysisView | None) -> Self:
        """Return the values with the table, and the columns of the model, that a view gives."""
        if view is None:
            return self
        data, options = view.data_of(self.data), view.options_of(self.options)
        return replace(self, view=view, data=data, options=options, study_data=self.data)

    @property
    def source(self) -> Data:
        """The `[data]` section with which a party reads its file."""
        if self.members:
            return self.data.read_whole()
        if self.view is None or self.study_data is None:
            return self.data
        if self.data.scaled:
            return self.study_data.only_where(self.view.where)
        return self.study_data.read_whole()

    @property
    def private(self) -> bool:
        """Whether DP is on."""
        return self.privacy.epsilon is not None

    @property
    def private_target(self) -> bool:
        """Whether nothing that depends on the target may reach the sites."""
        return self.target is not None and self.target.private

    @property
    def unit(self) -> str:
        """The unit that DP protects, and that the sites' declared `rows` count."""
        return "patient" if self.data.patient else "row"

    @property
    def shares_noise(self) -> bool:
        """Whether each site adds only a share of the noise that a sum must carry."""
        return self.private and self.privacy.noise == "shared"

    @property
    def noise_shares(self) -> int:
        """How many sites' noise it takes to give ε: the fewest honest sites in any opened sum."""
        return self.aggregation.threshold - self.privacy.colluders if self.shares_noise else 1

    def epsilon_of(self, site: str) -> float:
        """Return the ε that the whole run may cost this site, or infinity without DP."""
        asking = self.sites.values() if self.shares_noise else [self.sites[site]]
        return min(each.epsilon or self.privacy.epsilon or math.inf for each in asking)

    def training_rows(self, site: str) -> float:
        """Return a site's public number of training rows, from its declared `rows`."""
        return self.sites[site].rows * (1 - self.evaluation.holdout)

    @property
    def head_shape(self) -> tuple[int, ...]:
        """The shape of the head, which is one tensor. The task decides it."""
        return self.task.head.shape(self.network.width)

    @property
    def has_fixed_features(self) -> bool:
        """Whether the extractor is wholly frozen, so that only the head is trained."""
        return self.model.freeze == "all"

    @property
    def extractor_changes(self) -> tuple[Summand, ...]:
        """The summands that `Extractor.delta` fills."""
        parameters, statistics = self.network.parameters, self.network.statistics
        return (
            *(Summand(EXTRACTOR + name, shape, kind="update") for name, shape in parameters),
            *(Summand(EXTRACTOR + name, shape, kind="statistic") for name, shape in statistics),
        )

    @property
    def model_changes(self) -> tuple[Summand, ...]:
        """The summands for the changes to the extractor and to `head`."""
        return *self.extractor_changes, Summand("head", self.head_shape, kind="update")

    @property
    def local_training(self) -> Release:
        """The release `train`: the study's epochs on the extractor and the head."""
        return Release("train", "DP-SGD on the extractor and the head", epochs=self.training.epochs)

    @property
    def weighting_rounds(self) -> tuple[int, ...]:
        """The rounds in which the sites' weights are computed. In others, they are kept."""
        every = range(1, self.rounds + 1)
        if not self.private or self.shared_target_rows:
            return tuple(every)
        times = self.privacy.refreshes
        # Evenly spaced, and never in round 1, whose untrained model says nothing about a site.
        spaced = {1 + math.ceil(k * self.rounds / (times + 1)) for k in range(1, times + 1)}
        return tuple(round_ for round_ in every if round_ in spaced)
