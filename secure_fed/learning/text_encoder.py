"""A pinned Hugging Face encoder as a feature extractor: wholly frozen, or with LoRA adapters.

The study's author chooses the encoder, and a model's file may be a stranger's. So only the listed
architectures are built, from the plain settings in their configuration, and no code is fetched.
"""

import copy
import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Generator, Tensor, nn

from secure_fed.data.encoder_files import path_of, pinned_file
from secure_fed.data.tokens import PADDING, Tokeniser
from secure_fed.errors import InputError
from secure_fed.extras import require
from secure_fed.learning.ordinary_texts import ORDINARY_TEXTS
from secure_fed.learning.pretrained import pinned_weights
from secure_fed.study.keys.backbones import FIXED_LENGTH
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.encoders import (
    CONFIG,
    TOKENIZER,
    WEIGHTS,
    EncoderKeys,
    EncoderSource,
    most_tokens,
)
from secure_fed.study.keys.settings import ModelKeys

STORED_FILES = {CONFIG: "front.files.config", TOKENIZER: "front.files.tokenizer"}  # in a model

_SETTINGS = (
    *("vocab_size", "max_position_embeddings", "type_vocab_size", "pad_token_id"),
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_act", "layer_norm_eps", "relative_attention_num_buckets"),
    *("dim", "n_layers", "n_heads", "hidden_dim", "activation"),  # DistilBERT's names
)
_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}  # of a layer norm's tensors
_TOKENS_AT_A_TIME = {"cpu": 1024, "cuda": 16_384}  # in one pass, with the padding
_DROPPED = 0.15  # of the tokens, in a strong view


class TextEncoder(nn.Module):
    """Maps rows of tokens to features of a fixed length.

    An encoder gives all texts nearly the same direction, which would take up most of DP's clip
    norm. So `centre`, its mean output for some ordinary texts, is subtracted first.
    """

    centre: Tensor

    def __init__(self, network: Any, keys: EncoderKeys) -> None:
        super().__init__()
        self.network, self._pooling = network.eval(), keys.pooling
        self._last_token = network.config.vocab_size - 1
        self._pad = network.config.pad_token_id or 0
        self.register_buffer("centre", torch.zeros(keys.width))

    def train(self, mode: bool = True) -> "TextEncoder":
        """Stay in evaluation mode: with no dropout, a row's features depend on its tokens alone."""
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        return self._scaled(self.pooled(x))

    def pooled(self, x: Tensor) -> Tensor:
        """Return the encoder's own vector for each row. Rows of like length share a pass."""
        tokens = x.long()
        places = torch.arange(x.shape[1], device=x.device)
        is_real = (tokens > PADDING) | (places == 0)  # attention over no token would give NaN
        # A shared target comes from the coordinator, so its numbers may be anything.
        tokens = tokens.clamp(0, self._last_token).masked_fill(~is_real, self._pad)
        if torch.compiler.is_exporting():  # a traced graph cannot depend on the rows' lengths
            return self._one_pass(tokens, is_real.long())
        ends = (is_real * (places + 1)).amax(1)
        lengths, order = ends.sort(descending=True, stable=True)
        found = [self.centre.new_zeros(0, len(self.centre))]
        for rows, length in _passes(lengths.tolist(), _TOKENS_AT_A_TIME[x.device.type]):
            chosen = order[rows]
            found.append(self._one_pass(tokens[chosen, :length], is_real[chosen, :length].long()))
        return torch.cat(found)[order.argsort()]

    def _one_pass(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.network(input_ids=input_ids, attention_mask=mask)[0].float()
        if self._pooling == "first":
            return states[:, 0]
        weights = mask[..., None].float()
        return (states * weights).sum(1) / weights.sum(1)

    def _scaled(self, pooled: Tensor) -> Tensor:
        return FIXED_LENGTH * F.normalize(F.normalize(pooled) - self.centre)


_last: dict[object, TextEncoder] = {}  # the pretrained encoder that was built last, by its keys


def _passes(lengths: list[int], most_tokens: int) -> Iterator[tuple[slice, int]]:
    """Yield the rows of each pass and their longest length, given lengths in falling order."""
    start = 0
    while start < len(lengths):
        count = max(1, most_tokens // lengths[start])
        yield slice(start, start + count), lengths[start]
        start += count


class _Files(nn.Identity):
    """Holds the configuration and the tokenizer as tensors, so that a model's file has them."""

    def __init__(self, data: Data) -> None:
        super().__init__()
        for name, tensor in STORED_FILES.items():
            content = torch.frombuffer(
                bytearray(pinned_file(data.encoder, name)), dtype=torch.uint8
            )
            self.register_buffer(tensor.rpartition(".")[2], content)


def build_text(data: Data, model: ModelKeys, *, pretrained: bool) -> tuple[nn.Module, nn.Module]:
    """Return the frozen front and the trained part. With LoRA, the latter is the whole encoder."""
    require("text", f"The network {model.name}")
    keys = data.encoder.keys
    if pretrained:
        path, pin = path_of(WEIGHTS, keys.repository, data.encoder.local), str(model.sha256)
        encoder = _pretrained(data, pin, pinned_weights(path, pin))
    else:
        encoder = _untrained(data)
    files = OrderedDict[str, nn.Module](files=_Files(data))
    if model.lora_rank is None:
        return nn.Sequential(OrderedDict(files, encoder=encoder)), nn.Sequential()
    import peft

    lora = peft.LoraConfig(
        r=model.lora_rank, lora_alpha=2 * model.lora_rank, target_modules=keys.adapted
    )
    peft.inject_adapter_in_model(lora, encoder.network)
    return nn.Sequential(files), encoder.eval()


def _untrained(data: Data) -> TextEncoder:
    with torch.random.fork_rng(devices=[]):  # LoRA's draws must not depend on whether this runs
        return TextEncoder(_transformer(data), data.encoder.keys).requires_grad_(False)


def _pretrained(data: Data, pin: str, weights: Mapping[str, Tensor]) -> TextEncoder:
    """Return the encoder with these weights. Its copies share them, since they never change."""
    if (encoder := _last.get(key := (pin, data.encoder.keys, data.max_tokens))) is None:
        encoder = _untrained(data)
        _load(encoder.network, weights)
        x, _ = Tokeniser(data).rows(ORDINARY_TEXTS)
        encoder.centre.copy_(F.normalize(encoder.pooled(x)).mean(0))
        _last.clear()
        _last[key] = encoder
    shared = {id(each): nn.Parameter(each.data, False) for each in encoder.parameters()}
    return copy.deepcopy(encoder, shared)


def _transformer(data: Data) -> Any:
    """Build the architecture with random weights, once it is known to be the study's."""
    from transformers import AutoConfig, AutoModel

    def built() -> Any:
        network = AutoModel.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
        network.pooler = None  # it is for pretraining, and many files leave it out
        return network

    keys, content = data.encoder.keys, pinned_file(data.encoder, CONFIG)
    try:
        given = json.loads(content)
        config = AutoConfig.for_model(
            keys.architecture, **{k: given[k] for k in _SETTINGS if k in given}
        )
        found = given["model_type"], config.hidden_size, config.num_hidden_layers
        if found != (keys.architecture, keys.width, keys.layers):
            raise ValueError("it has another architecture, width or number of layers")
        if given.get("position_embedding_type", "absolute") != "absolute" or given.get(
            "is_decoder"
        ):
            raise ValueError("it is a decoder, or its positions are not absolute")
        with torch.device("meta"):
            if sum(each.numel() for each in built().parameters()) > keys.values:
                raise ValueError("it has more values")
        most = most_tokens(given)
    except Exception as error:  # transformers raises many kinds for a bad setting
        raise InputError(
            f"the encoder's {CONFIG} does not fit model.encoder ({error!s:.100}); draft that "
            "section with `secure-fed init --encoder`"
        ) from None
    if data.input_shape[0] > most:
        raise InputError(f"data.max_tokens is {data.max_tokens}; this encoder takes at most {most}")
    return built()


def _load(network: Any, weights: Mapping[str, Tensor]) -> None:
    """Copy in the weights, which may be those of a model that has a head on this encoder."""
    named = {}
    for name, value in weights.items():
        stem, dot, last = name.removeprefix(f"{network.base_model_prefix}.").rpartition(".")
        named[stem + _OLD_NAMES.get(dot + last, dot + last)] = value
    for name, value in network.state_dict().items():
        if name not in named or named[name].shape != value.shape:
            raise InputError(
                f"the weights do not fit the encoder's {CONFIG}, first at {name!r:.80}; set "
                "model.weights to a folder with both from one model"
            )
        value.copy_(named[name])


def with_stored_files(data: Data, keys: EncoderKeys, model_file: Path) -> Data:
    """Return a model's data keys, which take the encoder's small files from the model's own."""
    with safe_open(model_file, "np") as file:
        held = {name: tensor for name, tensor in STORED_FILES.items() if tensor in file.keys()}  # noqa: SIM118
        stored = {name: file.get_tensor(held[name]).tobytes() for name in STORED_FILES}
    return data.with_encoder(EncoderSource(keys, stored=stored))


def token_dropout(x: Tensor, generator: Generator) -> Tensor:
    """The strong view of text: hide some of each row's tokens, but never its first."""
    is_hidden = torch.rand(x.shape, generator=generator).to(x.device) < _DROPPED
    is_hidden[:, 0] = False
    return x.masked_fill(is_hidden, PADDING)
