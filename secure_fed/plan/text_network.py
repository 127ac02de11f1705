"""The checks and the shapes of a text encoder, from the study's keys alone."""

from collections.abc import Iterator

from secure_fed.study.keys.encoders import E5, ENCODERS, MOST_FILE_BYTES, EncoderKeys
from secure_fed.study.keys.settings import Settings

ENCODER_KEYS = {"freeze", "weights", "sha256", "encoder", "lora_rank"}  # those of `[model]`


def text_conflicts(settings: Settings) -> Iterator[str]:
    """Yield the problems of a study that has text, or an encoder, or both."""
    model = settings.model
    if model.name not in ENCODERS:
        yield (
            f"model.name {model.name} does not fit text; use {E5} or, for a network of your own, "
            "give its tokens as data.kind = 'tensors'"
        )
    elif settings.data.kind != "text":
        yield f"model.name {model.name} is for text; set data.kind and data.text, or remove it"
    elif model.encoder is None or model.sha256 is None:
        yield (
            "model.name is encoder, which needs model.sha256 and [model.encoder]; draft them with "
            "`secure-fed init --text COLUMN --encoder NAME`"
        )
    elif model.lora_rank and model.freeze:
        yield "model.lora_rank trains adapters within the frozen encoder; remove model.freeze"
    elif not model.lora_rank and model.freeze != "all":
        yield (
            f"model.freeze is {model.freeze}, but an encoder's own weights are never trained; "
            "remove it, and set model.lora_rank = 8 to fine-tune with LoRA"
        )


def adapter_shapes(keys: EncoderKeys, rank: int | None) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and the shape of each tensor that LoRA trains, as PEFT names them."""
    for name in keys.adapted if rank else ():
        yield f"network.{name}.lora_A.default.weight", (rank or 0, keys.width)
        yield f"network.{name}.lora_B.default.weight", (keys.width, rank or 0)


def frozen_bytes(keys: EncoderKeys) -> int:
    """Return an upper bound on the bytes of the frozen encoder in a model's file."""
    return 4 * (keys.values + keys.width) + MOST_FILE_BYTES
