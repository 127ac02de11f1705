"""Which of a study's keys its run never reads.

The digest leaves them out, so that a default can improve without changing the digest of a study
that does not use it. A key counts as used unless a rule here, or the method's `ignores`, names it.
"""

from collections.abc import Iterator

from secure_fed.plan.method import Method
from secure_fed.plan.registry import BUILT_IN
from secure_fed.study.keys.backbones import DINOV2, RESNETS
from secure_fed.study.keys.draft import Draft
from secure_fed.study.keys.settings import NETWORK_SECTIONS, Settings

_SHARES_OF_A_NETWORK = ("refreshes", "weights_share", "head_share", "evaluation_share")
_OF_DP = ("delta", "clip_norm", "noise", "colluders", *_SHARES_OF_A_NETWORK)


def unused_keys(settings: Settings, method: Method) -> set[str]:
    """Dotted keys, and whole sections."""
    others = set(type(settings).model_fields) - {*Settings.model_fields, method.options_key}
    unused = {*others, *_of_data(settings), *_of_target(settings, method)}
    unused |= set(method.ignores(Draft(settings.model_dump())))
    if not settings.private:
        unused |= {f"privacy.{key}" for key in _OF_DP}
    elif settings.privacy.noise != "shared":
        unused.add("privacy.colluders")
    return unused | set((_of_training if method.network else _of_analysis)(settings, method))


def _of_data(settings: Settings) -> Iterator[str]:
    if settings.data.kind != "images":
        yield from ("data.image_size", "data.channels")


def _of_target(settings: Settings, method: Method) -> Iterator[str]:
    if not method.may_share_target:
        yield "target.share"
    if not (method.may_share_target and settings.target and settings.target.share):
        yield "target.rows"
    yield "target.adapt"  # the plan stores what comes of it


def _of_training(settings: Settings, method: Method) -> Iterator[str]:
    model = settings.model
    if settings.evaluation.holdout == 0:
        yield "privacy.evaluation_share"
    if settings.private or settings.data.task != "classification":
        yield "training.balance_classes"
    if model.name not in RESNETS:
        yield "model.pretraining"
    if model.name != DINOV2:
        yield "model.colour"
    if not (model.extractor or model.norm in ("batch", "hbin", "fixed")) or model.freeze == "all":
        yield "aggregation.statistics_bound"
    if method.name in BUILT_IN:  # another's code may read any key
        yield "privacy.min_cell"
        if not method.needs_target:
            yield from ("training.target_batch_size", "training.target_learning_rate")
            yield from ("privacy.refreshes", "privacy.weights_share", "privacy.head_share")


def _of_analysis(settings: Settings, method: Method) -> Iterator[str]:
    yield from (*NETWORK_SECTIONS, "evaluation.holdout", "privacy.evaluation_share")
    if method.name in BUILT_IN:
        yield from (f"privacy.{key}" for key in _SHARES_OF_A_NETWORK)
        yield from ("aggregation.max_weight_ratio", "aggregation.statistics_bound")
        yield from ("seed", "aggregation.bits")
