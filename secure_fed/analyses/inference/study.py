"""The rules of a study that all analyses have in common."""

from collections.abc import Iterable, Iterator
from typing import Any

from secure_fed.methods import Draft, Release, Step, Summand
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import normalise

CELL_KINDS = ("Unlisted category", "Outside its range", "Censored")


def threshold_conflicts(draft: Draft) -> Iterator[str]:
    """Require all sites without DP, or repeated sums would reveal an absent site's part."""
    sites, threshold = len(draft["sites"]), draft["aggregation.threshold"]
    if threshold < sites and not draft.private:
        yield (
            f"aggregation.threshold is {threshold}, but without DP {draft['method']} needs all "
            f"{sites} sites in every sum, or a staged dropout would show one site's totals; "
            "remove it, or set privacy.epsilon"
        )


def data_of(draft: Draft) -> Data:
    """Return the `[data]` of a study whose keys have been checked."""
    return Data.model_validate(draft["data"])


def spelt(name: str, known: Iterable[str]) -> str | None:
    """Return the entry of `known` that matches `name`, ignoring case and spacing, or None."""
    return next((each for each in known if normalise(each) == normalise(name)), None)


def noisy_step(
    name: str, meaning: str, *totals: tuple[Release, tuple[int, ...]], **more: Any
) -> Step:
    """Declare a step under DP that sends these releases' totals, of these shapes, unchanged."""
    sums = [Summand(release.name, shape, kind="total") for release, shape in totals]
    return Step(name, meaning, sums, releases=[release for release, _ in totals], **more)
