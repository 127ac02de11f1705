"""COPA at a site, with or without a target."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.briefing import Briefing
from secure_fed.clients.methods.base import SiteMethod
from secure_fed.data.rows import UNLABELLED, Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import confident_labels, ensemble_head, peer_head
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import TrainingJob
from secure_fed.learning.weights import agreement_weight
from secure_fed.privacy.bounding import Values
from secure_fed.privacy.releases import training_rows
from secure_fed.schedule import shared_target_rows

_TRAINED = "trained/"  # in memory: a round's training, which its several steps share


class Copa(SiteMethod):
    _shared: tuple[Tensor, Tensor] | None = None  # the target as it was sent, and prepared

    def scores(self, briefing: Briefing, memory: Tensors) -> Tensors:
        """p_i on the shared target, padded with zeros to the rows that the study declares."""
        ensemble = self._ensemble(briefing, memory)
        p = self.extractor.probabilities(self._target(briefing), ensemble)
        return {"scores": F.pad(p, (0, 0, 0, shared_target_rows(self.settings) - len(p)))}

    def agreement(self, briefing: Briefing, memory: Tensors) -> Tensors:
        """Z_i: on what share of the rows the new model agrees with a confident prediction."""
        ensemble, rows = self._ensemble(briefing, memory), self.data.train

        def agreements(x: Tensor, labels: Tensor) -> Values:
            sure = Rows(x, labels).labelled()  # no other row can agree
            p = self.extractor.probabilities(sure.x, ensemble)
            return Values(((p.argmax(1) == sure.y) & self.counted(p))[:, None])

        if self.settings.shares_target:
            target = self._target(briefing)
            count = agreements(target, briefing.notes["pseudo_labels"]).total()
            return {"agreement": count / len(target)}

        def each_row() -> Iterator[Values]:
            yield agreements(rows.x, self._confident_labels(briefing.model))

        count = self.release("agreement", briefing.round, memory, each_row)
        out_of = training_rows(self.settings, self.name) if self.account else len(rows)
        return {"agreement": (count / out_of).clamp(0, 1)}

    def update(self, briefing: Briefing, memory: Tensors) -> Tensors:
        head_delta, fresh = self._trained_head_delta(briefing, memory), None
        if "agreement_total" in briefing.notes:
            total = float(briefing.notes["agreement_total"])
            own = float(self.agreement(briefing, memory)["agreement"])
            fresh = agreement_weight(own, total, len(briefing.opened["agreement"]), self.max_ratio)
        u = self.keep_weight(memory, fresh)
        for name in [name for name in memory if name.startswith(_TRAINED)]:
            del memory[name]
        return self.extractor.delta(briefing.model, u) | {"head": head_delta}

    def _target(self, briefing: Briefing) -> Tensor:
        assert briefing.target is not None
        if not (self._shared and self._shared[0].equal(briefing.target)):
            self._shared = briefing.target, self.extractor.prepare(briefing.target)
        return self._shared[1]

    def _ensemble(self, briefing: Briefing, memory: Tensors) -> Tensor:
        """Of all heads, with this site's new one."""
        model, delta = briefing.model, self._trained_head_delta(briefing, memory)
        return ensemble_head(model | {"head": model["head"] + delta / self.sites}, self.sites)

    def _trained_head_delta(self, briefing: Briefing, memory: Tensors) -> Tensor:
        """Train once a round, in this site's first sum of it. The extractor is left holding G_i."""
        start = torch.tensor([briefing.round, *briefing.model_digest])
        kept = {k.removeprefix(_TRAINED): v for k, v in memory.items() if k.startswith(_TRAINED)}
        if kept and kept["start"].equal(start):
            self.extractor.load(kept)
            return kept["head"]
        delta = self._train(briefing, memory)
        kept = self.extractor.state() | {"start": start, "head": delta}
        memory.update({_TRAINED + name: value for name, value in kept.items()})
        return delta

    def _train(self, briefing: Briefing, memory: Tensors) -> Tensor:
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
        job = TrainingJob("train", briefing.round, self.settings.training.epochs)
        self.trainer.fit(job, Objective(extractor, own, "both", frozen), self.data.train)
        return own.detach().cpu() - before

    def _confident_labels(self, model: Tensors) -> Tensor:
        """The broadcast model's predictions on this site's rows; -1 where it is unsure."""
        trained = self.extractor.state()
        self.extractor.load(model)
        p = self.extractor.probabilities(self.data.train.x, ensemble_head(model, self.sites))
        self.extractor.load(trained)
        labels = confident_labels(p, self.settings.copa.confidence)
        return labels.masked_fill(~self.counted(p), UNLABELLED)
