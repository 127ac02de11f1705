"""A method's access to a site's rows, which is only through the releases that it declares.

Under DP this is where a row's part is clipped and the noise is added. A method never holds the
rows, so all that it can return is computed from noised values and from the broadcast.
With `data.patient`, a patient's part is the mean of their rows' clipped parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.arrays import Array, Named, as_array, like, of_kind
from secure_fed.data.rows import ArrayRows, Rows, in_pieces
from secure_fed.data.units import Units
from secure_fed.learning.analysis_rows import Floats, analysis_rows
from secure_fed.learning.propensity import treatment_weights
from secure_fed.plan.declaration import DeclarationError
from secure_fed.plan.members import Member
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.steps import EVALUATION, Release
from secure_fed.privacy.account import Account, PartAccount
from secure_fed.privacy.bounding import Contributions, Values, bounded_total
from secure_fed.runtime.withheld import Withheld

if TYPE_CHECKING:
    from torch import Tensor

    from secure_fed.learning.extractor import Extractor
    from secure_fed.learning.objective import Objective
    from secure_fed.learning.trainer import Trainer, TrainingJob

EachRow = Callable[[Rows[Any]], Array | Contributions]
_Work = Callable[[], Named]
_Weighted = tuple[Contributions, Array]

HELD_OUT_AT_A_TIME = 4096


class SiteRows:
    """A site's rows, as its method sees them in `self.rows`.

    Under DP, `fit`, `gradient` and `total` clip and add noise. Without DP they work exactly.
    Your own method gets and gives tensors. The built-in analyses use NumPy arrays in their place.
    """

    def __init__(
        self,
        plan: Plan,
        site: str,
        parts: tuple[Rows[Any], Rows[Any]],
        extractor: Extractor | None,
        trainer: Trainer | None,
        account: Account | None,
    ) -> None:
        self._plan, self._site, self._extractor = plan, site, extractor
        self._trainer, self._account = trainer, account
        self._train, self._held_out = (
            replace(rows, x=extractor.prepare_own(rows.x)) if extractor else rows for rows in parts
        )
        self._read, self._is_weighed = self._train, False
        if extractor is None:
            self._train = self._analysed()
        self._round, self._memory, self._withheld = 0, Named(), Withheld(plan.method)

    def _analysed(self, weights: Floats | None = None) -> Rows[Any]:
        rows = analysis_rows(self._plan, self._read.as_arrays(), weights)
        return rows.as_tensors() if self._plan.uses_torch else rows

    def run_step(self, name: str, round_: int, memory: Named, work: _Work) -> Named:
        """Run the method's `work` for a step, and return what to send. The runtime calls this."""
        self._round, self._memory, self._withheld = round_, memory, Withheld(self._plan.method)
        values, step = work(), next(step for step in self._plan.steps if step.name == name)
        return self._withheld.fill(step, values) if self._plan.shares_noise else values

    def of_member(self, member: Member) -> SiteRows:
        """Return the rows as one of `[[analyses]]` sees them. The runtime calls this."""
        account = self._account and PartAccount(self._account, member.prefix)
        return SiteRows(member.plan, self._site, (self._read, self._held_out), None, None, account)

    def weigh(self, fitted: Array) -> None:
        """Give the rows their weights from an earlier fit. The runtime calls this."""
        if not self._is_weighed:
            weights = treatment_weights(self._plan, self._read.as_arrays(), as_array(fitted))
            self._train, self._is_weighed = self._analysed(weights), True

    def set_weights(self, weights: Floats) -> None:
        """Replace the weights of an analysis's rows, as when they are scaled to a mean of 1."""
        assert self._plan.view is not None
        x, names = self._train.x.copy(), sorted(self._plan.data.columns)
        x[:, names.index(self._plan.view.weights or "")] = weights
        self._train = replace(self._train, x=x)

    @property
    def as_read(self) -> ArrayRows:
        """An analysis's rows before its `where` and `formula`, in a run without DP."""
        assert not self._plan.private
        return self._read

    @property
    def count(self) -> float:
        """The number of training rows. Under DP it is the declared number, which is public."""
        return self._plan.training_rows(self._site) if self._plan.private else len(self._train)

    @property
    def plain(self) -> Rows[Any]:
        """The training rows themselves, with the extractor's inputs as `x` and the labels as `y`.

        Raises:
            InputError: If the study uses DP.
        """
        if self._plan.private:
            raise DeclarationError(
                self._plan.method,
                "it reads rows.plain, which DP cannot cover; use rows.fit and rows.total, or "
                "declare supports_dp=False",
            )
        return self._train

    @property
    def held_out(self) -> Rows:
        """The held-out rows of a run without DP. Only the runtime's own steps read them."""
        assert not self._plan.private
        return self._held_out

    def fit(self, release: str, objective: Objective) -> None:
        """Train the objective's parameters in place, with SGD or, under DP, with DP-SGD.

        Args:
            release: The name of a declared `Release` with `epochs`.
            objective: What to minimise. If it has no extractor, only its head is trained.

        Raises:
            InputError: If no such release is declared, or if the method has no network.
        """
        job = self._job(release, self._declared(release, training=True).epochs or 0)
        self._network()[1].fit(job, objective, self._inputs_of(objective))

    def gradient(self, release: str, objective: Objective) -> Tensor:
        """Sum the gradients of the rows' losses. A patient counts once, even without DP.

        Args:
            release: The name of a declared `Release` without `epochs`.
            objective: The loss to differentiate. Its `penalty` is left out.

        Returns:
            A flat tensor in the order of `objective.parameters()`. DP treats it as a `total`.

        Raises:
            InputError: If no such release is declared, or if the method has no network.
        """
        self._declared(release, training=False)
        job, trainer = self._job(release, 1), self._network()[1]
        total: Tensor = self._once(
            release, lambda: trainer.gradient(job, objective, self._inputs_of(objective))
        )
        return total

    def _job(self, release: str, epochs: int) -> TrainingJob:
        from secure_fed.learning.trainer import TrainingJob  # it imports torch

        return TrainingJob(release, self._round, epochs)

    def _network(self) -> tuple[Extractor, Trainer]:
        if self._extractor is None or self._trainer is None:
            raise DeclarationError(self._plan.method, "it has no network to train; use rows.total")
        return self._extractor, self._trainer

    def _inputs_of(self, objective: Objective) -> Rows:
        rows, extractor = self._train, self._network()[0]
        if objective.extractor:
            return rows
        return replace(rows, x=extractor.features(rows.x), y=extractor.labels_of(rows))

    def total(self, release: str, each_row: EachRow) -> Any:
        """Sum what the rows contribute. Each release is computed once in a round.

        Under DP, each row's part is clipped to the release's sensitivity, a part that is not finite
        counts as zero, and the sum is noised.

        Args:
            release: The name of a declared `Release` without `epochs`.
            each_row: A function that maps some rows to a tensor with one entry for each on its
                first axis. It must keep no state.

        Returns:
            The sum, in float64. Under shared noise it is a stand-in, to be sent unchanged.

        Raises:
            InputError: If no such release is declared, or `each_row` gives another number of rows.
        """
        self._declared(release, training=False)

        def exact() -> Any:
            pieces = self._contributions(release, each_row)
            if self._account:
                return bounded_total(pieces, self._account.plan[release].sensitivity)
            return reduce(add, (piece.total() for piece, _ in pieces))

        return self._once(release, exact)

    def noise_in(self, release: str) -> float:
        """Return the standard deviation of the noise that this site adds to a release."""
        return self._account.plan[release].own_deviation if self._account else 0.0

    def _once(self, release: str, exact: Callable[[], Any]) -> Any:
        memory, account = self._memory, self._account
        is_local = self._declared(release, training=False).local
        if account and self._plan.shares_noise and not is_local:
            if release not in self._withheld:
                self._withheld.keep(release, account.noised(release, self._round, exact))
            return self._withheld.stand_in(release)
        if int(memory.get(f"{release} round", 0)) != self._round:
            total = account.noised(release, self._round, exact) if account else exact()
            memory[release], memory[f"{release} round"] = total, like(total, np.array(self._round))
        return memory[release]

    def _declared(self, name: str, *, training: bool) -> Release:
        for step in self._plan.steps:
            for release in step.releases:
                is_usable = release.sensitivity != 0 and bool(release.epochs) == training
                if release.name == name and is_usable:
                    return release
        kind = "with" if training else "without"
        problem = f"it reads rows for {name!r}; declare a Release of that name, {kind} epochs"
        raise DeclarationError(self._plan.method, problem)

    def _contributions(self, release: str, each_row: EachRow) -> Iterator[_Weighted]:
        if release == EVALUATION:
            weights = Units.of(self._held_out).weights
            for piece in in_pieces(np.arange(len(weights)), HELD_OUT_AT_A_TIME):
                found = each_row(self._held_out.take(piece))
                yield self._checked(found, len(piece)), weights[piece]
        elif self._account and self._plan.method not in BUILT_IN:
            from secure_fed.runtime.one_by_one import one_by_one  # it imports torch

            yield from one_by_one(lambda row: self._checked(each_row(row), 1), self._train)
        else:
            rows = self._train
            yield self._checked(each_row(rows), len(rows)), Units.of(rows).weights

    def _checked(self, found: Array | Contributions, rows: int) -> Contributions:
        if not isinstance(found, Contributions) and np.ndim(found):
            found = Values(of_kind(as_array(found), tensor=self._plan.uses_torch))
        if not isinstance(found, Contributions) or len(found) != rows:
            problem = "rows.total needs one entry for each row; leave the adding to it"
            raise DeclarationError(self._plan.method, problem)
        return found
