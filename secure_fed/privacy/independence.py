"""Refuse, before the run, a network that would not train under DP as its author means it to.

The guarantee does not rest on these trials. A user's network gets one row at a time and is put
back after each, so one that mixes or remembers rows would silently do neither.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from secure_fed.errors import InputError
from secure_fed.learning.frozen import RUNNING, is_held
from secure_fed.learning.machine import seeded
from secure_fed.learning.networks import blueprint
from secure_fed.plan.terms import Recipe
from secure_fed.privacy.snapshot import Snapshot

_ROWS = 3  # of each kind


def check_private(module: nn.Module) -> None:
    """Refuse the layers that are known to keep something of the rows."""
    problems = []
    for name, layer in module.named_modules():
        where = f"the model's layer {name or 'itself'} ({type(layer).__name__})"
        has_statistics = isinstance(layer, nn.modules.batchnorm._BatchNorm) or any(
            RUNNING in buffer for buffer, _ in layer.named_buffers(recurse=False)
        )
        # Unless it is held, even a frozen layer uses and stores the batch's statistics in training.
        if has_statistics and not is_held(layer):
            problems.append(f"{where} uses batch statistics, which DP cannot cover; use GroupNorm")
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            problems.append(
                f"{where} rescales the entries that a row looks up, which DP cannot cover; "
                "remove max_norm"
            )
    if problems:
        raise InputError(*problems)


def check_independent(recipe: Recipe) -> None:
    """Try a user's network on made-up rows: it must take one alone, and mix and keep none."""
    network, name = blueprint(recipe.data, recipe.model, recipe.seed), recipe.model.extractor
    check_private(network.trained)
    is_trained = recipe.model.freeze != "all"
    module = network.trained if is_trained else network.front
    even = torch.rand(_ROWS, *recipe.data.input_shape, generator=seeded(0))
    made_up = torch.cat([even[:1] * 0, even, 2 * even - 1, 3 * even])
    snapshot = Snapshot([module])
    with torch.random.fork_rng(devices=[]):
        for training in (True, False) if is_trained else (False,):
            trial = _Trial(module, snapshot, f"model.extractor {name}", training)
            rows = torch.stack(list(trial.usable(made_up, network.width, stateless=is_trained)))
            trial.check_apart(rows)


class _Trial:
    """Runs a user's network in training or evaluation mode, and restores it after each call."""

    def __init__(self, module: nn.Module, snapshot: Snapshot, name: str, training: bool) -> None:
        self._module, self._snapshot, self._name = module, snapshot, name
        self._training = training

    def _run(self, x: Tensor) -> tuple[Tensor, list[str]]:
        """Return the features, and the names of the weights and buffers that were changed."""
        module, before = self._module, self._tensors()
        try:
            module.train(self._training)
            for layer in module.modules():
                if isinstance(layer, nn.modules.dropout._DropoutNd):
                    layer.eval()
            with torch.set_grad_enabled(self._training):
                features = module(x.clone())
            if trained := self._training * [p for p in module.parameters() if p.requires_grad]:
                torch.autograd.grad(features.sum(), trained, allow_unused=True)
            after = self._tensors()
            changed = [k for k, v in after.items() if k not in before or not _same(v, before[k])]
            return features.detach().float().clone(), changed
        finally:
            self._snapshot.restore()

    def _tensors(self) -> dict[str, Tensor]:
        named = *self._module.named_parameters(), *self._module.named_buffers()
        return {name: value.detach().to_dense().clone() for name, value in named}

    def usable(self, rows: Tensor, width: int, *, stateless: bool) -> Iterator[Tensor]:
        """Yield the rows that the network accepts singly. It may refuse some made-up ones."""
        failures = []
        for row in rows:
            try:
                features, changed = self._run(row[None])
                if features.shape[:2] != (1, width):
                    raise ValueError(f"it gives the shape {tuple(features.shape)}")
            except Exception as error:
                failures.append(error)
                continue
            if changed and stateless:
                raise InputError(
                    f"{self._name} changes its own {', '.join(changed[:5])} as it runs, which DP "
                    "cannot cover; let forward write to no buffer and no weight"
                )
            yield row
        if len(failures) == len(rows):
            raise InputError(
                f"{self._name} fails on a batch of one row ({failures[0]}), which is how DP runs "
                f"it; make it give the shape (1, {width}) for one row"
            ) from failures[0]

    def check_apart(self, rows: Tensor) -> None:
        """Refuse the network if a row's features in a batch differ from those it has alone."""
        alone, again = (torch.cat([self._run(row[None])[0] for row in rows]) for _ in range(2))
        if not _same(alone, again):
            return  # it is random, so this mode cannot tell
        try:
            gap = (self._run(rows)[0] - alone).nan_to_num(0, 0, 0).norm()
        except Exception:
            gap = torch.tensor(torch.inf)
        if gap > 1e-3 * alone.nan_to_num(0, 0, 0).norm() + 1e-6:
            raise InputError(
                f"{self._name} gives a row other features in a batch than alone, which DP cannot "
                "cover; let no layer mix the rows of a batch"
            )


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
