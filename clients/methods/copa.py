"""COPA at a site, with or without a target."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from clients.methods.base import SiteMethod
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import confident_labels, ensemble_head, peer_head
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import Phase
from secure_fed.learning.weights import agreement_weight
from secure_fed.privacy.releases import training_rows
from secure_fed.schedule import Briefing, shared_target_rows


@dataclass
class _Trained:
    """A round's training, which its several steps share. The extractor holds G_i."""

    start: tuple[int, bytes]
    head_delta: Tensor
    ensemble: Tensor  # of all heads, with this site's new one


class Copa(SiteMethod):
    _trained: _Trained | None = None
    _shared: tuple[Tensor, Tensor] | None = None  # the target as it was sent, and prepared

    def scores(self, briefing: Briefing, memory: Tensors) -> Tensors:
        """p_i on the shared target, padded with zeros to the rows that the study declares."""
        ensemble = self._train(briefing, memory).ensemble
        p = self.extractor.probabilities(self._target(briefing), ensemble)
        return {"scores": F.pad(p, (0, 0, 0, shared_target_rows(self.settings) - len(p)))}

    def agreement(self, briefing: Briefing, memory: Tensors) -> Tensors:
        """Z_i: on what share of the rows the new model agrees with a confident prediction."""
        ensemble, rows = self._train(briefing, memory).ensemble, self.data.train

        def agreements(x: Tensor, labels: Tensor) -> Tensor:
            sure = Rows(x, labels).labelled()  # no other row can agree
            predicted = self.extractor.probabilities(sure.x, ensemble).argmax(1)
            return (predicted == sure.y).double().sum(0, keepdim=True)

        if self.settings.shares_target:
            target = self._target(briefing)
            return {"agreement": agreements(target, briefing.notes["pseudo_labels"]) / len(target)}

        def exact() -> Tensor:
            return agreements(rows.x, self._confident_labels(briefing.model))

        count = self.release("agreement", briefing.round, memory, exact)
        out_of = training_rows(self.settings, self.name) if self.account else len(rows)
        return {"agreement": (count / out_of).clamp(0, 1)}

    def update(self, briefing: Briefing, memory: Tensors) -> Tensors:
        trained, notes, fresh = self._train(briefing, memory), briefing.notes, None
        if self.settings.method == "copa" and "agreement_total" in notes:
            total, contributors = float(notes["agreement_total"]), int(notes["contributors"])
            own = float(self.agreement(briefing, memory)["agreement"])
            fresh = agreement_weight(own, total, contributors, self.max_ratio)
        u = self.keep_weight(memory, fresh)
        return self.extractor.delta(briefing.model, u) | {"head": trained.head_delta}

    def evaluation(self, briefing: Briefing, memory: Tensors) -> Tensors:
        self._trained = None  # the extractor is about to be overwritten
        return super().evaluation(briefing, memory)

    def _target(self, briefing: Briefing) -> Tensor:
        assert briefing.target is not None
        if not (self._shared and self._shared[0].equal(briefing.target)):
            self._shared = briefing.target, self.extractor.prepare(briefing.target)
        return self._shared[1]

    def _train(self, briefing: Briefing, memory: Tensors) -> _Trained:
        """Train once a round, in whichever of its steps this site first takes part."""
        start = (briefing.round, briefing.model_digest)
        if self._trained and self._trained.start == start:
            return self._trained
        self._trained = None
        extractor, model, n = self.extractor, briefing.model, self.sites
        extractor.load(model)
        before = (model["initial_head"] + memory.get("head", 0)).float()
        own = extractor.trainable(before)
        # The frozen terms weigh `peer_weight` in all, shared evenly among the heads behind them.
        heads = [(n - 1, peer_head(model["head"], before, n))]
        if "target_head" in model:
            heads.append((1, model["target_head"]))
        each = self.settings.copa.peer_weight / sum(count for count, _ in heads)
        frozen = [(count * each, extractor.frozen(head)) for count, head in heads]
        phase = Phase("train", briefing.round, self.settings.training.epochs)
        self.trainer.fit(phase, Objective(extractor, own, "both", frozen), self.data.train)
        delta = own.detach().cpu() - before
        ensemble = ensemble_head(model | {"head": model["head"] + delta / n}, n)
        self._trained = _Trained(start, delta, ensemble)
        return self._trained

    def _confident_labels(self, model: Tensors) -> Tensor:
        """The broadcast model's predictions on this site's rows; -1 where it is unsure."""
        trained = self.extractor.state()
        self.extractor.load(model)
        p = self.extractor.probabilities(self.data.train.x, ensemble_head(model, self.sites))
        self.extractor.load(trained)
        return confident_labels(p, self.settings.copa.confidence)
