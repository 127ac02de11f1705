"""Everything that a site computes from its rows under DP, described once, as data.

The trainer, the accountant, the ledger and the report all read these descriptions.
`docs/privacy.md` proves each sensitivity.
"""

import math
from dataclasses import dataclass, replace

from secure_fed.schema.settings import Settings


@dataclass(frozen=True)
class Release:
    """`per_round` uses of the Gaussian mechanism in each of `rounds`, each on a Poisson sample."""

    name: str
    meaning: str
    step: str  # the sum that carries its result
    rounds: tuple[int, ...]
    sensitivity: float  # in L2, to adding or removing one row; 0 if it reads no row
    share: float  # of the budget
    per_round: int = 1
    sampling_rate: float = 1.0
    noise_multiplier: float = 0.0  # the noise's standard deviation over the sensitivity

    @property
    def count(self) -> int:
        return self.per_round * len(self.rounds)


def training_rows(settings: Settings, site: str) -> float:
    """Public: from the declared rows, never the true ones."""
    return settings.sites[site].rows * (1 - settings.evaluation.holdout)


def weighting_rounds(settings: Settings) -> tuple[int, ...]:
    """When the sites' weights are worked out afresh. In between, each keeps its last."""
    every = range(1, settings.rounds + 1)
    if not settings.private or settings.shares_target:
        return tuple(every)
    times = settings.privacy.refreshes
    # Evenly spaced, and never in round 1, whose untrained model says nothing about a site.
    spaced = {1 + math.ceil(k * settings.rounds / (times + 1)) for k in range(1, times + 1)}
    return tuple(round_ for round_ in every if round_ in spaced)


def evaluation_rounds(settings: Settings) -> tuple[int, ...]:
    if settings.evaluation.holdout == 0:
        return ()
    return (settings.rounds,) if settings.private else tuple(range(1, settings.rounds + 1))


def releases_of(settings: Settings, site: str) -> tuple[Release, ...]:
    """A site's releases for the whole run, with no noise chosen yet."""
    privacy, every = settings.privacy, tuple(range(1, settings.rounds + 1))
    rate = min(1.0, settings.training.batch_size / training_rows(settings, site))
    batches, weighting = max(1, round(1 / rate)), weighting_rounds(settings)

    def descent(name: str, meaning: str, step: str, epochs: int, share: float) -> Release:
        return Release(name, meaning, step, every, privacy.clip_norm, share, epochs * batches, rate)

    side = []
    if settings.shares_target:
        for name in ("scores", "agreement"):
            meaning = f"{name} on the public target, from the noised model alone"
            side.append(Release(name, meaning, name, every, 0.0, 0.0))
    elif settings.method == "copa":
        meaning = "the count of agreements"
        side.append(
            Release("agreement", meaning, "agreement", weighting, 1.0, privacy.weights_share)
        )
    elif settings.method == "gala":
        meaning, epochs = "class sums of unit-length features", settings.gala.head_epochs
        side.append(
            Release("centroids", meaning, "centroids", weighting, 1.0, privacy.weights_share)
        )
        side.append(
            descent("head", "DP-SGD on the head alone", "heads", epochs, privacy.head_share)
        )
    tables = 2 if len(settings.data.classes) == 2 else 1
    side.append(
        Release(
            "evaluation",
            "counts of outcomes on held-out rows",
            "evaluation",
            evaluation_rounds(settings),
            math.sqrt(tables),
            privacy.evaluation_share,
        )
    )
    side = [release for release in side if release.rounds]
    train = descent(
        "train", "DP-SGD on the extractor and the head", "update", settings.training.epochs, 1
    )
    return replace(train, share=1 - sum(release.share for release in side)), *side


def update_allowance(settings: Settings) -> int:
    """How far noise alone might move a parameter in a round: 8 deviations, generously.

    It needs no accountant and is a whole number, so every party derives the same bound.
    """
    if not settings.private:
        return 0
    training, privacy, widest = settings.training, settings.privacy, 0.0
    for site in settings.sites:
        rows, classical = (
            training_rows(settings, site),
            math.sqrt(2 * math.log(1.25 / privacy.delta)),
        )
        for release in releases_of(settings, site):
            if release.name in ("train", "head"):
                uses = release.sampling_rate * math.sqrt(release.count / release.share)
                multiplier = 2 + 2 * classical * uses / settings.epsilon_of(site)
                a_step = multiplier * privacy.clip_norm / (release.sampling_rate * rows)
                widest = max(widest, a_step * math.sqrt(release.per_round))
    return math.ceil(8 * widest * training.learning_rate / (1 - training.momentum))
