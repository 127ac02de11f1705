"""The model that a site would have had without the study: the same network, on its own rows.

It is trained after the run is over, without noise. It is never saved, and nothing of it is sent.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fed.arrays import as_array, as_tensor
from secure_fed.data.rows import Rows
from secure_fed.learning.objective import Objective
from secure_fed.learning.pixel_extractor import extractor_for
from secure_fed.learning.predictor import Predictor
from secure_fed.learning.trainer import SgdTrainer, TrainingJob
from secure_fed.plan import registry
from secure_fed.plan.plan import Plan
from secure_fed.study.defaults import defaults_for
from secure_fed.study.keys.settings import Training


def recipe_alone(plan: Plan) -> Plan:
    """Return the plan by which a site trains alone, for comparison.

    It keeps the study's training keys if they are for plain SGD, and otherwise takes the defaults
    without DP. It has no fewer rounds than those, so that a short study does not flatter itself.
    """
    keys = {key: plan.agreed[key] for key in ("data", "model", "sites")}
    usual = defaults_for(keys, registry.find_method(registry.BASELINE))
    if not plan.private and any(each.epochs for step in plan.steps for each in step.releases):
        return replace(plan, rounds=max(plan.rounds, usual["rounds"]))
    return replace(
        plan,
        rounds=usual["rounds"],
        training=Training(**usual["training"] | {"crop": plan.training.crop}),
    )


def predictions_alone(
    recipe: Plan, train: Rows, x: Tensor, advance: Callable[[int], None]
) -> Tensor:
    """Train on `train` alone, and predict `x`. `advance` is told each batch's number of rows."""
    extractor = extractor_for(recipe)
    trainer = SgdTrainer(recipe, "alone", recipe.seed, lambda _, rows: advance(rows))
    head, rows = (
        extractor.trainable(extractor.initial_head),
        replace(train, x=extractor.prepare_own(train.x)),
    )
    objective = Objective(extractor, head, "mixed" if recipe.training.augment else "plain")
    for round_ in range(1, recipe.rounds + 1):
        trainer.fit(TrainingJob("train", round_, recipe.training.epochs), objective, rows)
    return extractor.predictions(extractor.prepare_own(x), head)


def skip_encoder(plan: Plan, joint: Predictor, x: NDArray[Any]) -> NDArray[Any]:
    """Take the frozen encoder out of the joint model, and return the features that it then takes.

    They are the features that the run and the model trained alone have, and that a node has kept.
    """
    assert isinstance(joint, nn.Module)
    joint.front = nn.Identity()
    return as_array(extractor_for(plan).prepare_own(as_tensor(x)))
