"""The tensors of the last model of a run that an earlier release left unfinished."""

import json
import logging
from pathlib import Path

from torch import Tensor

from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.networks import build_network, first_draws
from secure_fed.learning.tensor_files import in_group, read_tensors
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import ModelKeys
from secure_fed.upgrade.run_state import LAST_CHECKPOINT_FORMAT

log = logging.getLogger("secure_fed")


def last_model(checkpoint: Path, data: Data, network: ModelKeys) -> dict[str, Tensor]:
    """Return a checkpoint's tensors as a model's file names them, rebuilding the frozen part."""
    stored, progress = read_tensors(checkpoint, LAST_CHECKPOINT_FORMAT)
    agreed = json.loads(checkpoint.with_name("run.json").read_bytes())["study"]
    with first_draws(agreed["seed"]):
        front = build_network(data, network, pretrained=True).front.state_dict(prefix="front.")
    model = in_group(stored, "model/")
    head = ensemble_head(model, len(agreed["sites"]))
    text = "this run stopped in round %d of %d, and its last model is used"
    log.warning(text, min(progress["round"], agreed["rounds"]), agreed["rounds"])
    trained = {name: value for name, value in model.items() if name.startswith(EXTRACTOR)}
    return trained | front | {"head.weight": head[:, :-1], "head.bias": head[:, -1]}
