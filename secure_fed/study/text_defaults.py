"""The defaults of a study of text that differ from those of other data.

`docs/guides/text.md` gives the reasons.
"""

from secure_fed.study.keys.draft import Document, Draft

_TOKENS, _TOKENS_WITH_LORA = 512, 256  # training keeps every token's activations in memory


def text_defaults(draft: Draft) -> Document:
    """Return defaults that come before the general ones, or none if the data is not text."""
    if not draft.is_text:
        return {}
    if draft["model.lora_rank"]:
        return {"rounds": 3, "data": {"max_tokens": _TOKENS_WITH_LORA}, "training": _lora(draft)}
    return {"data": {"max_tokens": _TOKENS}}


def _lora(draft: Draft) -> Document:
    batches = {"target_batch_size": 16} | ({} if draft.private else {"batch_size": 16})
    if draft["training.optimizer"] == "sgd":
        return batches
    rates = {"learning_rate": 5e-4, "target_learning_rate": 1e-4, "head_rate_factor": 20.0}
    return batches | rates | {"optimizer": "adam"}
