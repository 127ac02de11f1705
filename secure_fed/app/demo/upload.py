"""Catch one real upload on the wire, with the update that it hides, and draw the two."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from secure_fed.clients.site import Contribute
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.steps import Step
from secure_fed.protocols.fixed_point import TAG_WORDS
from secure_fed.protocols.messages import Receipt
from secure_fed.protocols.wire import Packet, decode
from secure_fed.reports.plots import COLOURS, embed
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.simulation.simulation import Tap
from secure_fed.transport.base import Handler

_FIRST_LAYER = (24, 27)  # It has 24 filters of 27 weights each.


class UploadTap(Tap):
    """Keeps a site's first upload for `step`, and the update that the upload hides."""

    def __init__(self, site: str, step: Step) -> None:
        self.site, self._step = site, step
        self.round = 0
        self.update: NDArray[np.float32] | None = None
        self.upload: NDArray[np.int32] | None = None

    def method(self, site: str, contribute: Contribute) -> Contribute:
        def watched(step: str, given: StepInput, memory: Tensors) -> Tensors:
            values = contribute(step, given, memory)
            if self.upload is None:
                self.round, self.update = given.round, None
                if step == self._step.name:
                    parts = [values[s.name].reshape(-1).numpy() for s in self._step.segments]
                    self.update = np.concatenate(parts)
            return values

        return watched if site == self.site else contribute

    def wire(self, site: str, handler: Handler) -> Handler:
        def watched(request: Packet) -> Packet | None:
            answer = handler(request)
            waiting = self.update is not None and self.upload is None
            if answer and waiting and isinstance(decode(answer.envelope)[1].body, Receipt):
                self.upload = np.frombuffer(answer.payload.data, "<i4")[:-TAG_WORDS].copy()
            return answer

        return watched if site == self.site else handler


def draw_upload(update: NDArray[np.float32], upload: NDArray[np.int32]) -> str:
    figure = Figure((8.6, 4.8), layout="constrained")
    grid = figure.subplots(2, 2, height_ratios=(2, 1))
    titles = ("The update, which stays at the site", "The upload, which the coordinator sees")
    for (image, histogram), values, title in zip(grid.T, (update, upload), titles, strict=True):
        layer = values[: np.prod(_FIRST_LAYER)].reshape(_FIRST_LAYER).astype(np.float64)
        limit = np.abs(layer).max()
        image.imshow(
            layer, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="none"
        )
        image.set(title=title, xticks=[], yticks=[], xlabel="Weight", ylabel="Filter")
        reach = np.quantile(np.abs(values.astype(np.float64)), 0.99)
        histogram.hist(values, bins=60, range=(-reach, reach), color=COLOURS[0])
        histogram.set(xlabel="Value, over all layers", yticks=[])
        histogram.locator_params(axis="x", nbins=5)
    return embed(figure)
