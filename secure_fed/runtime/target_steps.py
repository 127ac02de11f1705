"""The coordinator's steps on the target, which no site can replay.

The tensors that such a stage changes go to the sites with the next broadcast. A site takes them if
they are the method's own, and if the change to the model is within the plan's bound.
"""

import math

from secure_fed.arrays import Named
from secure_fed.learning.tensor_files import in_group, pack
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.runtime.coordinator_half import OWN, CoordinatorHalf, size_of_change
from secure_fed.runtime.shared_state import SharedState

_UNSENT = f"{OWN}target step/"  # in the coordinator's model, so that a checkpoint has them


def keep_target_step(plan: Plan, half: CoordinatorHalf, before: SharedState) -> None:
    """Note what a stage changed since `before`. Raises `ValueError` if sites would refuse it."""
    after, changed = SharedState.of(half.model, half.carry, 0, 0, {}), Named()
    for group, old, new in (
        ("model", before.model, after.model),
        ("carry", before.carry, after.carry),
    ):
        if gone := old.keys() - new.keys():
            raise ValueError(f"it removes {min(gone)}")
        changed |= {f"{group}/{k}": v for k, v in new.items() if not (k in old and v.equal(old[k]))}
    measure(plan, before.model, changed)
    half.model |= {f"{_UNSENT}{before.round}/{before.stage}/{k}": v for k, v in changed.items()}


def unsent_steps(half: CoordinatorHalf) -> bytes:
    """Return the steps on the target since the last sum that opened, as a part of a broadcast."""
    steps = in_group(half.model, _UNSENT)
    return pack(steps) if steps else b""


def forget_sent_steps(half: CoordinatorHalf) -> None:
    """Drop those steps, once a sum has opened on them."""
    for name in [name for name in half.model if name.startswith(_UNSENT)]:
        del half.model[name]


def measure(plan: Plan, model: Named, changed: Named) -> tuple[float, float]:
    """Return the L2 norm of a step's change to the model, and its share of the model's own.

    Raises `ValueError` if the step changes a tensor that it may not, or is too large.
    """
    parameters = {}
    for key, value in changed.items():
        group, _, name = key.partition("/")
        declared = plan.fields.get(name)
        is_model = declared is not None and declared.part == "model"
        is_network = name.startswith(EXTRACTOR) or name == "head"
        if not (
            declared and (declared.from_target or is_network) and is_model == (group == "model")
        ):
            raise ValueError("it changes a tensor that is neither the network's nor the target's")
        if is_model and not (value.shape == declared.shape and value.is_floating_point()):
            raise ValueError(f"its {name} has another shape or type")
        if not value.isfinite().all():
            raise ValueError(f"its {name} is not finite")
        if is_model:
            parameters[name] = value
    norm, share = size_of_change(plan, model, parameters)
    if not share <= plan.aggregation.max_target_step * (1 + math.sqrt(plan.tolerance)):
        raise ValueError(
            f"it moves the model by {share:.3g} of its norm, past aggregation.max_target_step"
        )
    return norm, share
