"""A whole study from DataFrames, as in a notebook, with each round's figures in TensorBoard.

Run it with `python examples/notebook.py DIR`, and watch it with `tensorboard --logdir DIR/board`.
It needs pandas and tensorboard. The patients are made up.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from torch.utils.tensorboard import SummaryWriter

import secure_fed


def patients(seed: int, count: int = 300) -> pd.DataFrame:
    """Make up one hospital's patients."""
    rng = np.random.default_rng(seed)
    age, smoker = rng.normal(60 + seed, 12, count).round(), rng.random(count) < 0.3
    risk = 1 / (1 + np.exp(-(0.15 * (age - 64) + 1.5 * smoker)))
    ward = pd.Categorical(rng.choice(["medical", "surgical"], count))
    return pd.DataFrame(
        {"age": age, "smoker": smoker, "ward": ward, "ill": rng.random(count) < risk}
    )


out = Path(sys.argv[1] if len(sys.argv) > 1 else "notebook")
sites = {"north": patients(0), "south": patients(1), "east": patients(2)}
target = patients(3)

study = secure_fed.draft(sites, target.drop(columns="ill"), label="ill")

with SummaryWriter(out / "board") as board:

    def to_tensorboard(figures: secure_fed.RoundFigures) -> None:
        for name, value in figures.scores.items():
            board.add_scalar(name, value, figures.round)
        board.add_scalar("bytes_up", figures.bytes_up, figures.round)

    run = secure_fed.simulate(study.replace({"rounds": 4}), out / "run", on_round=to_tensorboard)

model = secure_fed.load_model(run)
target["risk"] = model.predict(target)[:, 1].numpy()
print(f"AUC at the target: {secure_fed.evaluate(run, target, out / 'scores')['auc']:.2f}")
