"""A site's rows, as a method gets them: only through the releases that its plan declares.

Under DP this is where a row's part is clipped and the noise is added. A method never holds the
rows, so all that it can return is computed from noised values and from the broadcast.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor, Tensors
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import Trainer, TrainingJob
from secure_fed.plan.compiler import EVALUATION
from secure_fed.plan.method import DeclarationError
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.steps import Release
from secure_fed.privacy.bounding import Contributions, Values, bounded_total

if TYPE_CHECKING:
    from secure_fed.privacy.account import Account

EachRow = Callable[[Rows], Tensor | Contributions]

_HELD_OUT_AT_A_TIME = 4096


class SiteRows:
    """`SiteMethod.rows`. Without DP the same calls train and add plainly."""

    def __init__(
        self,
        plan: Plan,
        site: str,
        parts: tuple[Rows, Rows],
        extractor: Extractor | None,
        trainer: Trainer | None,
        account: "Account | None",
    ) -> None:
        """`parts` are the rows to train on and those held out, as they were read."""
        self._plan, self._site, self._extractor = plan, site, extractor
        self._trainer, self._account = trainer, account
        self._train, self._held_out = (
            replace(rows, x=extractor.prepare(rows.x)) if extractor else rows for rows in parts
        )
        self._round, self._memory = 0, Tensors()

    def begin_step(self, round_: int, memory: Tensors) -> None:
        """The runtime calls this before each step."""
        self._round, self._memory = round_, memory

    @property
    def count(self) -> float:
        """The number of training rows. Under DP it is the declared number, which is public."""
        return self._plan.training_rows(self._site) if self._plan.private else len(self._train)

    @property
    def plain(self) -> Rows:
        """The training rows themselves: `x` for the extractor, and `y`. Refused under DP."""
        if self._plan.private:
            raise DeclarationError(
                self._plan.method,
                "it reads rows.plain, which DP cannot cover; use rows.fit and rows.total, or "
                "declare supports_dp=False",
            )
        return self._train

    def fit(self, release: str, objective: Objective) -> None:
        """Lower the objective by the release's epochs, changing its parameters in place.

        An objective with no extractor trains its head on the extractor's present features.
        """
        if self._extractor is None or self._trainer is None:
            raise DeclarationError(self._plan.method, "it has no network to fit; use rows.total")
        epochs, rows = self._declared(release, training=True).epochs, self._train
        if objective.extractor is None:
            rows = replace(rows, x=self._extractor.features(rows.x))
        self._trainer.fit(TrainingJob(release, self._round, epochs or 0), objective, rows)

    def total(self, release: str, each_row: EachRow) -> Tensor:
        """The sum of what the rows contribute, in float64. It is computed once a round.

        `each_row` takes some rows, and gives a tensor with one entry on its first axis for each.
        It must keep nothing. Under DP each entry is clipped to the release's sensitivity, one
        that is not finite counts as zero, and the sum is noised.
        """
        self._declared(release, training=False)
        memory, account = self._memory, self._account
        if int(memory.get(f"{release} round", 0)) != self._round:
            pieces = self._contributions(release, each_row)
            if account:
                bound = account.plan[release].sensitivity
                total = account.noised(release, self._round, lambda: bounded_total(pieces, bound))
            else:
                total = reduce(torch.add, (piece.total() for piece in pieces))
            memory[release], memory[f"{release} round"] = total, torch.tensor(self._round)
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

    def _contributions(self, release: str, each_row: EachRow) -> Iterator[Contributions]:
        if release == EVALUATION:
            order = torch.arange(len(self._held_out))
            pieces: Iterable[Rows] = map(
                self._held_out.take, torch.split(order, _HELD_OUT_AT_A_TIME)
            )
        elif self._account and self._plan.method not in BUILT_IN:
            yield from self._one_by_one(each_row)
            return
        else:
            pieces = [self._train]
        yield from (self._checked(each_row(piece), len(piece)) for piece in pieces)

    def _one_by_one(self, each_row: EachRow) -> Iterator[Contributions]:
        """A user's function gets one row at a time, so it cannot make one depend on another.

        A row on which it fails counts as zero, since refusing the step would tell of that row.
        """
        blank = Rows(torch.zeros_like(self._train.x[:1]), torch.zeros_like(self._train.y[:1]))
        shape = self._checked(each_row(blank), 1).total().shape
        yield Values(torch.zeros(0, *shape))
        for index in torch.arange(len(self._train))[:, None]:
            try:
                own = self._checked(each_row(self._train.take(index)), 1).total()
            except Exception:  # noqa: S112
                continue
            if own.shape == shape:
                yield Values(own[None])

    def _checked(self, found: Tensor | Contributions, rows: int) -> Contributions:
        if isinstance(found, Tensor) and found.ndim:
            found = Values(found.detach().cpu())
        if isinstance(found, Tensor) or len(found) != rows:
            problem = "rows.total needs one entry for each row; leave the adding to it"
            raise DeclarationError(self._plan.method, problem)
        return found
