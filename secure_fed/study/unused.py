"""Find the keys of a study that its run never reads.

The digest leaves them out, so that a default can improve without changing the digest of a study
that does not use it. A key counts as used unless a rule here, or the method's `ignores`, names it.
"""

from secure_fed.plan.declaration import Declaration
from secure_fed.plan.registry import BUILT_IN
from secure_fed.study.keys.draft import Draft
from secure_fed.study.keys.settings import Settings

_SHARES = ("weights_share", "head_share", "evaluation_share")
_OF_DP = ("delta", "clip_norm", "noise", "colluders", "refreshes", *_SHARES)


def unused_keys(settings: Settings, method: Declaration) -> set[str]:
    """Return the dotted keys, and the whole sections, that the run never reads."""
    others = set(type(settings).model_fields) - {*Settings.model_fields, method.options_key}
    unused = {*others, *method.ignores(Draft(settings.model_dump()))}
    unused.add("target.adapt")  # the plan stores the decision that follows from it
    if settings.data.kind != "images":
        unused |= {"data.image_size", "data.channels"}
    if not method.may_share_target:
        unused.add("target.share")
    if not (method.may_share_target and settings.target and settings.target.share):
        unused.add("target.rows")
    if not settings.private:
        unused |= {f"privacy.{key}" for key in _OF_DP}
    elif settings.privacy.noise != "shared":
        unused.add("privacy.colluders")
    return unused | set(method.unused_keys(settings, is_built_in=method.name in BUILT_IN))
