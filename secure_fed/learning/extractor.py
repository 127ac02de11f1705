"""A party's working copy of the feature extractor G, and the global model as named tensors.

The global model holds `extractor.*`, `head`, and whatever further heads a method keeps.
Integer buffers, such as batch norm's counter, are no part of it.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from secure_fed.data.rows import as_input, pieces_of
from secure_fed.learning.heads import logits
from secure_fed.learning.networks import build_extractor, feature_width
from secure_fed.learning.trainer import pick_device, seeded
from secure_fed.study.settings import Settings

Tensors = dict[str, Tensor]

PREFIX = "extractor."
_ROWS_AT_A_TIME = 256


class Extractor:
    def __init__(self, settings: Settings) -> None:
        self.device = pick_device(settings.device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.set_state(seeded(settings.seed, "initial model").get_state())
            self.module = build_extractor(settings.data, settings.model).to(self.device)
            head = nn.Linear(feature_width(settings.model), len(settings.data.classes))
        self.initial_head = torch.cat([head.weight, head.bias[:, None]], dim=1).detach()
        self.statistics = {PREFIX + name for name, _ in self.module.named_buffers()}

    def __call__(self, x: Tensor) -> Tensor:
        """Features in training mode."""
        if x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)  # quicker convolutions on a CPU
        features: Tensor = self.module(x)
        return features

    def parameters(self) -> Iterator[Tensor]:
        return self.module.parameters()

    def _live(self) -> Tensors:
        state = self.module.state_dict(prefix=PREFIX)
        return {name: value for name, value in state.items() if value.is_floating_point()}

    def state(self) -> Tensors:
        return {name: value.to("cpu", copy=True) for name, value in self._live().items()}

    def load(self, model: Mapping[str, Tensor]) -> None:
        for name, value in self._live().items():
            value.copy_(model[name].view_as(value))

    def trainable(self, head: Tensor) -> Tensor:
        return head.to(self.device, torch.float32, copy=True).requires_grad_()

    def frozen(self, head: Tensor) -> Tensor:
        return head.detach().to(self.device, torch.float32)

    @torch.no_grad()
    def features(self, x: Tensor) -> Tensor:
        """Features of all rows in evaluation mode, on the CPU."""
        self.module.eval()
        try:
            pieces = pieces_of(x, _ROWS_AT_A_TIME)
            return torch.cat([self(as_input(piece.to(self.device))).cpu() for piece in pieces])
        finally:
            self.module.train()

    def probabilities(self, x: Tensor, head: Tensor) -> Tensor:
        return logits(self.features(x), head.detach().float().cpu()).softmax(1)

    def delta(self, model: Mapping[str, Tensor], weight: float) -> Tensors:
        """u·ΔG since `model`. Running statistics go unweighted, so that variances stay positive."""
        return {
            name: (value.cpu() - model[name]).mul_(1.0 if name in self.statistics else weight)
            for name, value in self._live().items()
        }
