"""Criteria that judge a classifier without labels, and how well each tracks its accuracy."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr

from secure_fed.learning import criteria
from secure_fed.learning.heads import ensemble_head

ESTIMATES = ("Average confidence", "Neighbours' confidence")


def predictions(method, model, rows):
    """The features and probabilities that one of a coordinator's models gives these rows."""
    method.extractor.load(model)
    features = method.extractor.features(rows)
    return features, method.extractor.classify(features, ensemble_head(model, method.sites))


def figures_of(features, p, y):
    """The true accuracy, and each criterion."""
    neighbours = criteria.nearest(features)
    return {
        "accuracy": float((p.argmax(1) == y).float().mean()),
        "Average confidence": float(p.amax(1).mean()),
        "Neighbours' confidence": criteria.estimated_accuracy(p, neighbours),
        "Negative entropy": -float(torch.special.entr(p).sum(1).mean()),
        "Information": criteria.information(p),
        "Consistency": criteria.consistency(p, neighbours),
        "Nuclear norm": float(torch.linalg.matrix_norm(p, "nuc") / (len(p) * p.shape[1]) ** 0.5),
        "Soft neighbourhood density": _density(p),
        "Dispersion": _dispersion(features, p),
    }


def _density(p):
    """The entropy of each row's likeness to the others (arXiv 2108.10860), over its most."""
    likeness = (F.normalize(p) @ F.normalize(p).T / 0.05).fill_diagonal_(-torch.inf)
    return float(torch.special.entr(likeness.softmax(1)).sum(1).mean() / np.log(len(p)))


def _dispersion(features, p):
    """The share of the features' variance that lies between the predicted classes."""
    calls, centred = F.one_hot(p.argmax(1)).float(), features - features.mean(0)
    between = (calls.T @ centred).square().sum(1) / calls.sum(0).clamp(min=1)
    return float(between.sum() / centred.square().sum())


def tables(runs):
    """Each run has the figures of its last two models. Adaptation comes between them."""
    last, pairs = [run["models"][-1] for run in runs], [r["models"] for r in runs if r["adapted"]]
    gains = np.array([after["accuracy"] - before["accuracy"] for before, after in pairs])
    print(f"\n{len(last)} runs; {len(pairs)} adapted, of which {(gains < -0.01).sum()} lost 1%\n")
    print("| Criterion | Rank correlation with accuracy | With adaptation's gain | Right sign |")
    print("|---|---|---|---|")
    for name in list(last[0])[1:]:
        level = spearmanr([m[name] for m in last], [m["accuracy"] for m in last]).statistic
        changes = np.array([after[name] - before[name] for before, after in pairs])
        right = (np.sign(changes) == np.sign(gains))[abs(gains) > 0.01].mean()
        print(f"| {name} | {level:.2f} | {spearmanr(changes, gains).statistic:.2f} | {right:.0%} |")
    print("\n| Estimate | Network | Runs | Mean error | Bias | Nine in ten within | Worst |")
    print("|---" * 7 + "|")
    for name in ESTIMATES:
        for network in ("all", *sorted({run["network"] for run in runs})):
            own = [run["models"][-1] for run in runs if network in ("all", run["network"])]
            errors = np.array([100 * (model[name] - model["accuracy"]) for model in own])
            sizes = abs(errors)
            cells = f"{sizes.mean():.1f} | {errors.mean():+.1f} | {np.quantile(sizes, 0.9):.0f}"
            print(f"| {name} | {network} | {len(own)} | {cells} | {sizes.max():.0f} |")
