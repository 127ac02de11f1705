"""See that this machine has all that a study trains with, before anything is written or spent."""

import torch

from secure_fed import plugins
from secure_fed.errors import InputError
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.trainer import pick_device, seeded, seeding_users_code
from secure_fed.schema.settings import Settings


def check_ready(settings: Settings) -> None:
    pick_device(settings.device)
    for key, name in settings.plugins.items():
        plugins.find(name, key)
    if not (settings.model.sha256 or settings.trains_users_code):
        return
    extractor = Extractor(settings)
    if next(extractor.parameters(), None) is None:
        raise InputError("model.extractor has nothing to train; set model.freeze to all")
    if own_view := settings.training.strong_view:
        x, shape = torch.zeros(2, *settings.data.input_shape), settings.data.input_shape
        try:
            with seeding_users_code(settings, seeded(0)):
                view = extractor.strong_view(x, seeded(0))
            if (view.shape, view.dtype) != (x.shape, x.dtype):
                raise ValueError(f"it gives {view.dtype} of shape {tuple(view.shape[1:])}")
        except Exception as error:
            raise InputError(
                f"training.strong_view {own_view} fails ({error}); make it map one row, a float32 "
                f"tensor of shape {shape}, to another"
            ) from error
