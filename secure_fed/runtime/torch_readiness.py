"""The checks before a run that need torch: of the device, the network and a user's code."""

import torch

from secure_fed.errors import InputError
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.machine import pick_device, seeded
from secure_fed.learning.networks import blueprint
from secure_fed.learning.patches import check_users_view
from secure_fed.learning.start import first_model
from secure_fed.learning.trainer import seeding_users_code
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.runtime.rehearsal import rehearse


def check_code(plan: Plan) -> None:
    """Check the device, and try any code or weights that the study brings."""
    pick_device(plan.device)
    if plan.model.sha256 or plan.trains_users_code:
        _check_network(plan)
    if plan.method not in BUILT_IN:
        rehearse(plan)


def check_first_model(plan: Plan) -> None:
    """Check that the model that the study starts from fits its network."""
    first_model(plan, Extractor(plan))


def _check_network(plan: Plan) -> None:
    extractor = Extractor(plan)
    if extractor.trains_users_module and next(extractor.parameters(), None) is None:
        raise InputError("model.extractor has nothing to train; set model.freeze to all")
    if (
        plan.model.extractor
        and blueprint(plan.data, plan.model, plan.seed).pin() != plan.network.frozen_sha256
    ):
        raise InputError(
            f"the frozen weights of model.extractor {plan.model.extractor} are not those that the "
            "plan pins; if you have changed them, make the Study again, and if they are random, "
            "draw them with torch or load them from a file"
        )
    if (own_view := plan.training.strong_view) and plan.task.has_masks:
        with seeding_users_code(plan, seeded(0)):
            check_users_view(plan)
    elif own_view:
        x, shape = torch.zeros(2, *plan.data.input_shape), plan.data.input_shape
        try:
            with seeding_users_code(plan, seeded(0)):
                view = extractor.strong_view(x, seeded(0))
            if (view.shape, view.dtype) != (x.shape, x.dtype):
                raise ValueError(f"it gives {view.dtype} of shape {tuple(view.shape[1:])}")
        except Exception as error:
            raise InputError(
                f"training.strong_view {own_view} fails ({error}); make it map one row, a float32 "
                f"tensor of shape {shape}, to another"
            ) from error
