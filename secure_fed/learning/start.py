"""A run's first model: a new one, or the earlier one that the study pins."""

from secure_fed.errors import InputError
from secure_fed.learning.extractor import Extractor, Tensors
from secure_fed.learning.frozen import is_same_frozen
from secure_fed.learning.model import tensors_of
from secure_fed.learning.networks import frozen_tensors
from secure_fed.plan.start import start_file
from secure_fed.plan.terms import Recipe
from secure_fed.storage import sha256_of


def first_model(recipe: Recipe, extractor: Extractor) -> Tensors:
    """Return the first `extractor.*` and `head`, given an extractor that is newly built."""
    new, given = extractor.state() | {"head": extractor.initial_head}, recipe.model.start_from
    if given is None or recipe.model.start is None:
        return new
    path, pin = start_file(given), recipe.model.start.sha256
    if (found := sha256_of(path)) != pin:
        raise InputError(
            f"{path} has the SHA-256 {found}, but model.start pins {pin}; give the pinned model, "
            "or pin this one with `secure-fed enroll STUDY --replace`"
        )
    stored = tensors_of(path, recipe.data, recipe.model)
    frozen = frozen_tensors(recipe)
    expected = extractor.state() | frozen | recipe.task.head.stored(new["head"])
    wanted = {name: tuple(value.shape) for name, value in expected.items()}
    for name in sorted(wanted.keys() | stored.keys()):
        shape = tuple(stored[name].shape) if name in stored else "absent"
        if shape != wanted.get(name):
            raise InputError(
                f"model.start_from is another network: its {name} is {shape}, and this study's is "
                f"{wanted.get(name, 'absent')}; give the earlier study's network"
            )
        if name in frozen and not is_same_frozen(stored[name], frozen[name]):
            raise InputError(
                f"model.start_from is another network: its frozen {name} has other values; give "
                "the earlier study's network, weights and seed"
                + ", or freeze a part of load_model(run).extractor"
                * extractor.trains_users_module
            )
        if name not in frozen and not stored[name].float().isfinite().all():
            raise InputError(f"{path} is damaged: {name} is not finite; restore it from a backup")
    stored["head"] = recipe.task.head.restored(stored)
    return {name: stored[name].to(value.dtype) for name, value in new.items()}
