"""A table's results as Markdown and as a plot. `results[row][seed][target]` is a cell's."""

import numpy as np
from matplotlib.figure import Figure


def _accuracies(by_seed):
    return np.array([[cell["accuracy"] for cell in cells] for cells in by_seed])


def markdown(targets, results):
    lines = [
        f"| | {' | '.join(targets)} | Mean | Seeds' means | Against the first |",
        "|---" * (len(targets) + 4) + "|",
    ]
    baseline = _accuracies(next(iter(results.values()))).mean()
    for name, by_seed in results.items():
        found = _accuracies(by_seed)
        cells = [f"{value:.1f}" for value in (*found.mean(0), found.mean())]
        cells.append(", ".join(f"{value:.1f}" for value in found.mean(1)) if len(found) > 1 else "")
        cells.append(f"{found.mean() - baseline:+.1f}, {found.mean() / baseline:.2f}×")
        undone = sum(cell["undone"] for row in by_seed for cell in row)
        note = f" (target steps undone: {undone})" if undone else ""
        lines.append(f"| {name}{note} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(targets, results):
    figure = Figure(figsize=(8, 1.3 + 0.33 * len(results)), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(results))
    found = np.array([_accuracies(by_seed).mean(0) for by_seed in results.values()])
    for target, column, marker in zip(targets, found.T, "osD^v", strict=False):
        axes.scatter(column, rows, s=22, marker=marker, alpha=0.75, label=target)
    axes.scatter(found.mean(1), rows, s=220, marker="|", color="black", label="mean")
    axes.set_yticks(rows, [name.replace("`", "") for name in results])
    axes.set(xlabel="Accuracy on the target, %", ylim=(len(rows) - 0.5, -0.5), axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(targets) + 1, frameon=False)
    return figure
