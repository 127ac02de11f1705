"""Choose the method and the network that `init` drafts, and give the reasons.

Under DP they are those that lose least to the noise. Without DP, only large images need a choice.
"""

import math
from dataclasses import dataclass

from secure_fed.app.drafting.choice import Choice
from secure_fed.app.drafting.enough_rows import deviation_at, shortage
from secure_fed.app.drafting.survey import Survey
from secure_fed.study.keys.backbones import DINOV2, DINOV2_SIZE, HOG, LINEAR, SPECTRA, fixed_network
from secure_fed.study.keys.draft import Document, Draft
from secure_fed.study.keys.encoders import E5, OTHER_ENCODER
from secure_fed.tasks import task_named

# With fewer rows in a class for each deviation of noise, one sum beats many. Pretrained features
# gather each class about its centroid, so they gain less from many.
_ROWS_TO_NOISE = {HOG: 25, DINOV2: 200, SPECTRA: 60, E5: 200}
# On pretrained features, GALA is within a point of the best method from this many rows for each
# deviation of noise, in all and in a class. Under DP it neglects a class far below an even share.
_GALA_ROWS, _GALA_ROWS_A_CLASS, _GALA_LEAST_OF_EVEN_SHARE = 200, 20, 0.5

_NETWORKS = {
    E5: "is a pretrained encoder of English. It is frozen, so each text passes it once, and only a "
    "linear head is trained, which bears noise well. Each party fetches its 133 MB once. For "
    "another language, draft again with --encoder.",
    LINEAR: "is a linear model of the columns, which has the fewest values for noise to fall on.",
    HOG: "is fixed histograms of edges, which suit small drawings and writing and need no "
    f"download. For small photographs, try {DINOV2}, and remove data.image_size.",
    SPECTRA: "is fixed features of each channel's level, strength and spectrum, so only a linear "
    "head is trained, which bears noise well. cnn1d needs far more rows.",
    DINOV2: "is pretrained and frozen, so only a linear head is trained, which needs few rows and "
    f"bears noise well. Each party fetches its 88 MB once. It sees {DINOV2_SIZE} pixels; 224 is "
    "slower, and keeps more detail. cnn needs no download, and learns from scratch at 32 pixels.",
}


@dataclass(frozen=True)
class Reasoned:
    """A key's value, and a few sentences for a comment above it."""

    value: str
    why: str


@dataclass(frozen=True)
class DraftedRecipe:
    """What `init` chose. A part that is None is left to the user or to the study's defaults."""

    method: Reasoned | None = None
    network: Reasoned | None = None
    colour: Reasoned | None = None
    on_noise: str = ""  # a comment for `privacy.noise`
    remarks: tuple[str, ...] = ()  # for the terminal

    @property
    def keys(self) -> Document:
        """The chosen keys on which the defaults of other keys depend."""
        keys: Document = {"method": self.method.value} if self.method else {}
        return keys | ({"model": {"name": self.network.value}} if self.network else {})


def recipe_for(
    outline: Draft, survey: Survey, epsilon: float | None, choice: Choice
) -> DraftedRecipe:
    """Choose the method, the network and the handling of colour, where the user has not.

    `outline` holds the study's `data` and `target` sections, and each site's declared rows.
    """
    if choice.is_analysis or outline.has_masks:
        return DraftedRecipe()
    if outline.is_text:
        return _text_recipe(outline, survey, epsilon, choice)
    name, remarks = fixed_network(outline), []
    method = _private_method(outline, survey, epsilon) if epsilon and not choice.method else None
    network = colour = None
    if method or (epsilon and not outline.is_table) or (name == DINOV2 and _has_classes(outline)):
        network = Reasoned(name, f"{name} {_NETWORKS[name]}")
        at = f"at ε = {epsilon:g}" if epsilon else "for images of this size"
        used = f"{method.value} on {name}" if method else name
        remarks.append(f"{at} the study uses {used}; its comments say why")
    elif survey.on_network:
        remarks.append(survey.on_network)
    if network and name == DINOV2 and survey.stains_differ:
        colour = Reasoned(
            "muted",
            "Each party's images have a tint of their own, as from a stain. So dinov2-small sees "
            "each image twice, as it is and in normalised grey, and colour counts half as much. "
            'That takes twice as long. If the classes differ mainly in colour, set this to "kept".',
        )
        remarks.append("the parties' images differ in tint, so model.colour is muted")
    if epsilon and (too_few := shortage(outline, survey, epsilon)):
        remarks.append(too_few)
    return DraftedRecipe(method, network, colour, _on_noise(outline, method), tuple(remarks))


def _text_recipe(
    outline: Draft, survey: Survey, epsilon: float | None, choice: Choice
) -> DraftedRecipe:
    method = _private_method(outline, survey, epsilon) if epsilon and not choice.method else None
    network = Reasoned(E5, f"{E5} {_NETWORKS[E5]}")
    if survey.encoder:
        network = Reasoned(OTHER_ENCODER, "The encoder that --encoder named is pinned and frozen.")
    used = f"{method.value} on " if method else ""
    remarks = [f"the study uses {used}{network.value}; its comments say why"] * (not survey.encoder)
    if epsilon and (too_few := shortage(outline, survey, epsilon)):
        remarks.append(too_few)
    return DraftedRecipe(method, network, None, _on_noise(outline, method), tuple(remarks))


def _has_classes(outline: Draft) -> bool:
    return task_named(outline["data.task"]).has_classes


def _on_noise(outline: Draft, method: Reasoned | None) -> str:
    less = math.sqrt(max(1, len(outline["sites"]) - 1))
    needs = " It needs the method centroids or fedsgd." if method and method.value == "gala" else ""
    return (
        'Each site adds all the noise that ε needs, and so trusts nobody. With "shared", the noise '
        f"in a sum is {less:.2g} times smaller, but ε holds only while at most `colluders` sites "
        f"side with the coordinator, and each site's policy must allow it.{needs}"
    )


def _private_method(outline: Draft, survey: Survey, epsilon: float) -> Reasoned:
    gradients = "fedsgd sums one gradient a round, in which all sites' rows outweigh the noise"
    if outline.is_table or not _has_classes(outline):
        return Reasoned("fedsgd", f"{gradients}.")
    if survey.stains_differ:
        return Reasoned("fedsgd", f"{gradients}. Stained specimens look too alike for centroids.")
    rows, classes = [site["rows"] for site in outline["sites"].values()], len(survey.classes)
    each, network = sum(rows) / classes, fixed_network(outline)
    rows_to_noise = each / (deviation_at(epsilon) * math.sqrt(len(rows)))
    size = f"The sites declare about {each:,.0f} rows a class"
    suits_gala = (
        outline["target.private"] is False
        and network in (DINOV2, E5)
        and rows_to_noise >= max(_GALA_ROWS_A_CLASS, _GALA_ROWS / classes)
        and (survey.rarest_share or 0) * classes >= _GALA_LEAST_OF_EVEN_SHARE
    )
    if suits_gala:
        why = (
            f"{size}, which is enough at this ε for gala. It weights the sites by their likeness "
            "to the target. With fewer rows or less ε, centroids does better."
        )
        return Reasoned("gala", why)
    if rows_to_noise < _ROWS_TO_NOISE[network]:
        why = (
            f"{size}, which is few at this ε. So centroids spends it all on one sum, of each "
            "class's features. With more rows or more ε, fedsgd draws finer boundaries."
        )
        return Reasoned("centroids", why)
    why = (
        f"{size}, which is enough at this ε for many sums. {gradients}. With fewer rows "
        "or less ε, centroids does better."
    )
    return Reasoned("fedsgd", why)
