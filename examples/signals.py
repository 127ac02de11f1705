"""Signals from start to end, on made-up recordings of a steady, a fast and a knocking machine.

python examples/signals.py OUT
"""

import sys

import numpy as np

import secure_fed

CLASSES = np.array(["steady", "fast", "knocking"])


def recordings(seed, count=90, steps=96):
    """Windows of (channels, steps), in millivolts. Each site's sensors have their own gains."""
    rng = np.random.default_rng(seed)
    y, time = rng.integers(3, size=count), np.arange(steps)
    phase = rng.uniform(0, 2 * np.pi, (count, 1))
    hum = np.sin(phase + time * np.where(y == 1, 0.9, 0.4)[:, None])
    knocks = 4.0 * (y == 2)[:, None] * ((time + rng.integers(24, size=(count, 1))) % 24 == 0)
    x = np.stack([hum, 0.5 * hum + knocks], axis=1) + rng.normal(0, 0.3, (count, 2, steps))
    return 200 * rng.uniform(0.7, 1.4, (2, 1)) * x + 1000, CLASSES[y]


sites = {name: recordings(seed) for seed, name in enumerate(["north", "south", "west"])}
x, y = recordings(9)  # the target, whose labels are used for scoring only
study = secure_fed.draft(sites, target=(x, y)).replace({"rounds": 4, "training.epochs": 1})
run = secure_fed.simulate(study, sys.argv[1])
print(f"Accuracy on the target: {run.metrics['accuracy']:.0%}")

model = secure_fed.load_model(run)
print("Its first window is", model.classes[model.predict(x[:1]).argmax()])
