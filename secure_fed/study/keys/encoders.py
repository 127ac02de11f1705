"""What a study must know of a text encoder, without loading it or torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from secure_fed.study.keys.draft import Document, Draft
from secure_fed.study.keys.section import KeySection, Sha256

E5, OTHER_ENCODER = ENCODERS = "e5-small", "encoder"  # values of `model.name`
CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"

MOST_FILE_BYTES = 32 * 2**20  # of the configuration and the tokenizer together
MOST_VALUES = 2**28

_AS_IN_BERT = ("encoder.layer.{}.attention.self.query", "encoder.layer.{}.attention.self.value")
# Each `model_type` that may be built, and the two projections in each layer that LoRA adapts.
ADAPTED = {
    "bert": _AS_IN_BERT,
    "camembert": _AS_IN_BERT,
    "distilbert": ("transformer.layer.{}.attention.q_lin", "transformer.layer.{}.attention.v_lin"),
    "mpnet": ("encoder.layer.{}.attention.attn.q", "encoder.layer.{}.attention.attn.v"),
    "roberta": _AS_IN_BERT,
    "xlm-roberta": _AS_IN_BERT,
}
_COUNT_FROM_TWO = ("camembert", "mpnet", "roberta", "xlm-roberta")  # their positions do


class EncoderKeys(KeySection):
    """A study's `[model.encoder]` section. `model.sha256` pins the weights."""

    repository: (
        Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$", max_length=200)] | None
    ) = None
    architecture: Literal["bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta"]
    width: Annotated[int, Field(ge=2, le=4096)]
    layers: Annotated[int, Field(ge=1, le=48)]
    values: Annotated[int, Field(ge=1, le=MOST_VALUES)]
    config_sha256: Sha256
    tokenizer_sha256: Sha256
    prefix: Annotated[str, Field(max_length=200)] = ""
    pooling: Literal["mean", "first"] = "mean"

    @property
    def adapted(self) -> list[str]:
        """The names of the projections that LoRA adapts, in the network's own order."""
        return [each.format(n) for n in range(self.layers) for each in ADAPTED[self.architecture]]


E5_SHA256 = "45bfa60070649aae2244fbc9d508537779b93b6f353c17b0f95ceccb1c5116c1"
E5_KEYS = EncoderKeys(
    repository="intfloat/e5-small-v2",
    architecture="bert",
    width=384,
    layers=12,
    values=33_360_512,
    config_sha256="5dfb0363cd0243be179c03bcaafd1542d0fbb95e8cbcf575fff3e229342adc2f",
    tokenizer_sha256="d241a60d5e8f04cc1b2b3e9ef7a4921b27bf526d9f6050ab90f9267a1f9e5c66",
    prefix="query: ",  # its authors put this before any text that is to be classified
)


@dataclass(frozen=True)
class EncoderSource:
    """Where one party finds the encoder's files.

    Attributes:
        keys: The encoder, as the study describes and pins it.
        local: The study's `model.weights`: a folder, or the weights in it. None means the hub.
        stored: The configuration and the tokenizer by file name, if a model's file holds them.
    """

    keys: EncoderKeys
    local: Path | None = None
    stored: Mapping[str, bytes] | None = None


def most_tokens(config: Mapping[str, Any]) -> int:
    """Return the most tokens that an encoder with this `config.json` takes."""
    return int(config["max_position_embeddings"]) - 2 * (config["model_type"] in _COUNT_FROM_TWO)


def encoder_defaults(name: str, draft: Draft) -> Document:
    """Return the defaults of `[model]` for one of `ENCODERS`."""
    defaults = {"name": name, "freeze": None if draft["model.lora_rank"] else "all"}
    pinned = {"sha256": E5_SHA256, "encoder": E5_KEYS.model_dump()}
    return defaults | (pinned if name == E5 else {})
