"""The defaults of a study whose labels are masks."""

import math

from secure_fed.study.keys.draft import Document, Draft

_SIZE = 96  # pixels
_LARGEST_CROP = 128
_PATCHES_A_ROUND, _MOST_EPOCHS = 128, 16  # a site of a few dozen images still takes enough steps


def mask_defaults(draft: Draft, mean_rows: float) -> Document:
    """Return the defaults that differ for masks, if the study has them, at sites of this size."""
    if not draft.has_masks:
        return {}
    size = draft["data.image_size"]
    rate = 0.03 if draft["training.optimizer"] == "sgd" else 0.01
    training = {
        "optimizer": "adam",
        "epochs": min(_MOST_EPOCHS, math.ceil(_PATCHES_A_ROUND / mean_rows)),
        "batch_size": 4,
        "learning_rate": rate,
        "target_batch_size": 4,
        "target_learning_rate": rate / 4,
        "weight_decay": 0.0,
    }
    if isinstance(size, int) and size > _LARGEST_CROP:
        training["crop"] = _LARGEST_CROP
    if draft.private:
        training |= {"batch_size": 16}
    return {"rounds": 8, "data": {"image_size": _SIZE}, "training": training}
