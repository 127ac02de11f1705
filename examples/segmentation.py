"""Segmentation from arrays: made-up cells with their nuclei, under four microscopes.

python examples/segmentation.py OUT
"""

import sys

import numpy as np

import secure_fed

SIDE = 32
rng = np.random.default_rng(0)


def slides(tint, count=24):
    """Return images, and masks in which 0 is the background, 1 a cell and 2 its nucleus."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    top, left, radius = rng.uniform([10, 10, 7], [22, 22, 10], (count, 3)).T[..., None, None]
    distance = np.hypot(rows - top, columns - left) / radius
    masks = (distance < 1).astype(np.uint8) + (distance < 0.5)
    images = np.array([220, 150, 70])[masks][..., None] * np.array(tint)
    return (images + rng.normal(0, 8, images.shape)).clip(0, 255).astype(np.uint8), masks


tints = {"north": (1, 0.8, 0.9), "south": (0.9, 0.7, 1), "west": (1, 0.9, 0.8)}
sites = {name: slides(tint) for name, tint in tints.items()}
images, masks = slides((0.7, 0.8, 0.9))  # the target's masks are used for scoring only

study = secure_fed.draft(sites, (images, masks), task="segmentation")
run = secure_fed.simulate(study.replace({"rounds": 3, "training.epochs": 2}), sys.argv[1])
print(f"Dice on the target: {run.metrics['dice']:.2f}. Pictures: {run.path / 'report.html'}")

predicted = secure_fed.load_model(run).predict(images)
print(f"The first nucleus has {int((predicted[0] == 2).sum())} pixels.")
