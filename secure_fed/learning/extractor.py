"""A party's working copy of the feature extractor G, and the global model as named tensors.

The global model holds `extractor.*`, `head`, and whatever further heads a method keeps.
Integer buffers, such as batch norm's counter, and all that is frozen are no part of it.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from secure_fed.data import spill
from secure_fed.data.rows import Rows, as_input, pieces_of
from secure_fed.errors import InputError
from secure_fed.learning.augment import strong_views_for
from secure_fed.learning.encoded_rows import encoding_of, through_memory, through_store
from secure_fed.learning.feature_store import store_in_use
from secure_fed.learning.frozen import RUNNING, sha256_of_tensors
from secure_fed.learning.fused.fronts import fused, fused_type, has_frozen_encoder
from secure_fed.learning.machine import mixes_precision, pick_device
from secure_fed.learning.networks import build_network, first_draws
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.plan.terms import Recipe
from secure_fed.study.keys.backbones import RESNETS

Tensors = dict[str, Tensor]

_FEWEST_ROWS, _MOST_ROWS = 32, 256  # in one pass without gradients
_VALUES_AT_A_TIME = 3 * 2**18  # activations are many times larger
_MOST_KEPT_BYTES = 32 * 2**20  # of features, for reuse
_SHARE_OF_FREE_GPU_MEMORY = 0.25  # for one party's rows


class Extractor:
    """A working copy of the network. Its methods take rows that have been through `prepare`."""

    keeps_rows_apart = False  # whether even the rounding of a row's features ignores other rows

    def __init__(self, recipe: Recipe) -> None:
        self.device = pick_device(recipe.device)
        self._mixed = mixes_precision(recipe.precision, self.device)
        self.task = recipe.task
        with first_draws(recipe.seed):
            network = build_network(recipe.data, recipe.model, pretrained=True)
            head = self.task.head.module(network.width)
        self.front, self.module = network.front.to(self.device), network.trained.to(self.device)
        self._frozen = {EXTRACTOR + name for name in network.frozen}
        buffers = {EXTRACTOR + name for name, _ in self.module.named_buffers()}
        self._constants = buffers & self._frozen
        self.statistics = (buffers - self._frozen) & {*self.module.state_dict(prefix=EXTRACTOR)}
        self._constants_at_first = self._digests_of_constants()
        self.strong_view = strong_views_for(recipe)
        self.width = network.width
        random = self.task.head.join(head.state_dict())
        if recipe.model.statistics == "pretrained" or recipe.model.encoder:
            random.zero_()  # a random head's gradients would scramble the pretrained features
        self.initial_head = self.task.first_head(random)
        self._relative = recipe.model.name in RESNETS
        self._features_once = recipe.model.freeze == "all"
        self.trains_users_module = bool(recipe.model.extractor) and not self._features_once
        self.has_adapters = bool(recipe.model.lora_rank)
        self._is_text, self._to_fuse = bool(recipe.model.encoder), fused_type(recipe, self.device)
        self._encoding: str | None = None
        if has_frozen_encoder(recipe):
            self._encoding = encoding_of(recipe, (self.device, self._mixed, self._to_fuse))
        # Quicker on a CPU, but a user's module may call `view`, which refuses it.
        self._channels_last = recipe.data.kind == "images" and not recipe.model.extractor
        self._recent = deque[tuple[Tensor, bytes, Tensor]](maxlen=2)  # rows, state, features

    @torch.no_grad()
    def prepare(self, x: Tensor) -> Tensor:
        """Run the rows once through any wholly frozen backbone, and move them to a free GPU."""
        if self._encoding and self._is_text:
            x = through_memory(x, (self._encoding, self.keeps_rows_apart), self._encode)
        elif self._features_once:
            x = spill.concatenate(self._encode(x))
        return self._placed(x)

    @torch.no_grad()
    def prepare_own(self, x: Tensor) -> Tensor:
        """Prepare rows from the party's own data, with any features that earlier studies kept.

        Never give it rows that another party sent. From the time that they took, that party could
        tell which of them are in this party's data.
        """
        if (store := store_in_use()) is None or self._encoding is None or len(x) == 0:
            return self.prepare(x)
        apart = self.keeps_rows_apart
        return self._placed(through_store(x, self._encoding, self._encode, store, apart=apart))

    def _encode(self, x: Tensor) -> Iterator[Tensor]:
        if self._to_fuse and len(x):  # not sooner, since many extractors never encode a row
            self.front, self._to_fuse = fused(self.front, self._to_fuse), None
        return self._in_pieces(x, self.front, partial(self._run, self.front))

    def _placed(self, x: Tensor) -> Tensor:
        if self.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(self.device)
            if x.nbytes <= _SHARE_OF_FREE_GPU_MEMORY * free:
                return x.to(self.device)
        return x

    def __call__(self, x: Tensor) -> Tensor:
        """Return the rows' features in training mode."""
        return self._run(self.module, self.past_front(x))

    def past_front(self, x: Tensor) -> Tensor:
        """Pass rows through the frozen front, unless `prepare` has done so already."""
        return x if self._features_once else self._run(self.front, x)

    def in_full_precision(self, x: Tensor) -> Tensor:
        """Return features in training mode, with the trained part always in float32."""
        return self._run(self.module, self.past_front(x), may_mix=False)

    def _run(self, module: nn.Module, x: Tensor, *, may_mix: bool = True) -> Tensor:
        if self._channels_last and x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._mixed and may_mix):
            result: Tensor = module(x)
        return result.float()

    def _in_pieces(
        self, x: Tensor, module: nn.Module, run: Callable[[Tensor], Tensor], width: int = 0
    ) -> Iterator[Tensor]:
        """Yield the rows' features a piece at a time, from `run`, which calls `module`.

        `width` is the number of values that `run` gives for a row, if that is not the network's.
        """
        if len(x) == 0:  # a user's `x.view(len(x), -1)` would fail
            yield torch.zeros(0, width or self.width)
            return
        size = min(_MOST_ROWS, max(_FEWEST_ROWS, _VALUES_AT_A_TIME // max(1, x[:1].numel())))
        for piece in pieces_of(x, size):
            yield run(as_input(piece.to(self.device))).cpu()

    def parameters(self) -> Iterator[Tensor]:
        """Yield the parameters that are trained."""
        return (parameter for parameter in self.module.parameters() if parameter.requires_grad)

    def _live(self) -> Tensors:
        state = self.module.state_dict(prefix=EXTRACTOR)
        return {k: v for k, v in state.items() if v.is_floating_point() and k not in self._frozen}

    def _digests_of_constants(self) -> dict[str, str]:
        state = self.module.state_dict(prefix=EXTRACTOR) if self._constants else {}
        return {name: sha256_of_tensors({name: state[name]}) for name in sorted(self._constants)}

    def _check_constants(self) -> None:
        """Stop if training has changed a buffer that is in no sum, whose change would be lost."""
        for name, found in self._digests_of_constants().items():
            if found != self._constants_at_first[name]:
                raise InputError(
                    f"model.extractor changed its buffer {name.removeprefix(EXTRACTOR)}, which a "
                    f"trial had found constant; put {RUNNING!r} in its name, so that it is summed"
                )

    def state(self) -> Tensors:
        """Return a copy of the trained part, named as in the shared model."""
        return {name: value.to("cpu", copy=True) for name, value in self._live().items()}

    def load(self, model: Mapping[str, Tensor]) -> None:
        """Load the trained part from a shared model."""
        for name, value in self._live().items():
            value.copy_(model[name].view_as(value))

    def replace(self, module: nn.Module) -> None:
        """Take another trained part, and forget the features that the last one gave."""
        self.module = module
        self._recent.clear()

    def trainable(self, head: Tensor) -> Tensor:
        """Return a copy of a head, for an `Objective` to train."""
        return head.to(self.device, torch.float32, copy=True).requires_grad_()

    def frozen(self, head: Tensor) -> Tensor:
        """Return a head without gradients, for an `Objective` to train against."""
        return head.detach().to(self.device, torch.float32)

    @torch.no_grad()
    def features(self, x: Tensor) -> Tensor:
        """Return the rows' features in evaluation mode, on the CPU. Recent ones are cached."""
        state = hashlib.sha256()
        for value in self._live().values():
            state.update(value.cpu().contiguous().numpy().data)
        for rows, digest, found in self._recent:
            if rows is x and digest == state.digest():
                return found
        self.module.eval()
        try:
            found = torch.cat(list(self._in_pieces(x, self.module, self)))
        finally:
            self.module.train()
        if found.nbytes <= _MOST_KEPT_BYTES:
            self._recent.append((x, state.digest(), found))
        return found

    def probabilities(self, x: Tensor, head: Tensor) -> Tensor:
        """Return the task's predictions for these rows, with this head."""
        return self.classify(self.features(x), head)

    def predictions(self, x: Tensor, head: Tensor) -> Tensor:
        """Return what is scored, as (rows, values). Unless that is masks, it is `probabilities`."""
        return self.probabilities(x, head)

    def labels_of(self, rows: Rows) -> Tensor:
        """Return the labels that go with the `features` of these rows."""
        return rows.y

    def classify(self, features: Tensor, head: Tensor) -> Tensor:
        """Return the task's predictions, such as class probabilities, from these features."""
        return self.task.predictions(self.task.head.apply(features, head.detach().float().cpu()))

    def delta(self, model: Mapping[str, Tensor], weight: float = 1.0) -> Tensors:
        """Return the extractor's change since `model`, times `weight`.

        Running statistics are not weighted, so that variances stay positive.
        """
        self._check_constants()
        return {
            name: (value.cpu() - model[name]).mul_(
                1 / self.unit(name, model) if name in self.statistics else weight
            )
            for name, value in self._live().items()
        }

    def unit(self, name: str, model: Mapping[str, Tensor]) -> Tensor | float:
        """Return the unit in which a running statistic's change since `model` is summed.

        A pretrained variance can be in the thousands. Its change goes as a multiple of itself, so
        that it neither passes the bound, nor needs a wider one that would coarsen the others.
        """
        return model[name].clamp(min=1) if self._relative and name.endswith("running_var") else 1.0
