"""`init --epsilon`: the method and the network that lose least to the noise, and why.

The choice follows from the study's public numbers alone.
"""

import math
from dataclasses import dataclass

from secure_fed.errors import InputError
from secure_fed.schema.backbones import DINOV2, DINOV2_SIZE, HOG, LINEAR, fixed_network
from secure_fed.schema.draft import Document, Draft

_NOISE_AT_ONE = 3.7  # about the Gaussian mechanism's deviation at ε = 1 and δ = 1e-5
# With fewer rows in a class for each deviation of noise, one sum beats many. Pretrained features
# gather each class about its centroid, so they gain less from many.
_ROWS_TO_NOISE = {HOG: 25, DINOV2: 200}

_NETWORKS = {
    LINEAR: "is a linear model of the columns, which has the fewest values for noise to fall on.",
    HOG: "is fixed histograms of edges, which suit small drawings and writing and need no "
    f"download. For small photographs, try {DINOV2}, and remove data.image_size.",
    DINOV2: "is pretrained and frozen, so noise falls on a linear head alone. Each party fetches "
    f"its 88 MB once. It sees {DINOV2_SIZE} pixels; 224 is slower, and keeps more detail.",
}


@dataclass(frozen=True)
class PrivateRecipe:
    """Each reason is a few sentences, for a comment above its key."""

    epsilon: float
    method: str
    network: str
    why_method: str
    why_network: str
    on_noise: str

    @property
    def keys(self) -> Document:
        """Those of the study that it sets."""
        privacy, model = {"epsilon": self.epsilon}, {"name": self.network}
        return {"method": self.method, "privacy": privacy, "model": model}

    @property
    def remark(self) -> str:
        """For the terminal."""
        chosen = f"{self.method} on {self.network}"
        return f"at ε = {self.epsilon:g} the study uses {chosen}; its comments say why"


def check_epsilon(epsilon: float | None) -> None:
    """Before any file is read."""
    if epsilon is not None and not 0 < epsilon < math.inf:
        raise InputError(f"--epsilon is {epsilon:g}; give a number above 0, or leave it out")


def recipe_for(outline: Draft, epsilon: float) -> PrivateRecipe:
    """`outline` has the study's `data`, and each site's declared rows."""
    rows = [site["rows"] for site in outline["sites"].values()]
    network = fixed_network(outline)
    method, why = _method(outline, sum(rows), _NOISE_AT_ONE / epsilon * math.sqrt(len(rows)))
    less = math.sqrt(max(1, len(rows) - 1))
    on_noise = (
        'Each site adds all the noise that ε needs, and so trusts nobody. With "shared", the noise '
        f"in a sum is {less:.2g} times smaller, but ε holds only while at most `colluders` sites "
        "side with the coordinator, and each site's policy must allow it."
    )
    return PrivateRecipe(
        float(epsilon), method, network, why, f"{network} {_NETWORKS[network]}", on_noise
    )


def _method(outline: Draft, rows: int, noise: float) -> tuple[str, str]:
    gradients = "fedsgd sums one gradient a round, in which all sites' rows outweigh the noise"
    if outline.is_table or outline["data.task"] not in (None, "classification"):
        return "fedsgd", f"{gradients}."
    each = rows / len(outline["data.classes"])
    size = f"The sites declare about {each:,.0f} rows a class"
    if each < _ROWS_TO_NOISE[fixed_network(outline)] * noise:
        return "centroids", (
            f"{size}, which is few at this ε. So centroids spends it all on one sum, of each "
            "class's features. With more rows or more ε, fedsgd draws finer boundaries."
        )
    return "fedsgd", (
        f"{size}, which is enough at this ε for many sums. {gradients}. With fewer rows "
        "or less ε, centroids does better."
    )
