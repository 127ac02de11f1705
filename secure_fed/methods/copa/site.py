"""COPA at a site, with or without a target."""

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import confident_labels, ensemble_head, peer_head
from secure_fed.learning.tensor_files import in_group
from secure_fed.learning.weights import agreement_weight
from secure_fed.methods import Objective, SiteMethod, StepInput
from secure_fed.methods.copa import agreement_resolution
from secure_fed.tasks.base import UNLABELLED

_TRAINED = "trained/"  # prefixes, in memory, the training that a round's steps share


class CopaSite(SiteMethod):
    _shared: tuple[Tensor, Tensor] | None = None  # the target as it was sent, and prepared

    def scores(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return p_i, the predictions on the shared target, padded to the declared rows."""
        ensemble = self._ensemble(given, memory)
        p = self.extractor.probabilities(self._target(given), ensemble)
        return {"scores": F.pad(p, (0, 0, 0, self.terms.shared_target_rows - len(p)))}

    def agreement(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return Z_i, the share of rows on which the new model matches a confident label."""
        ensemble = self._ensemble(given, memory)

        def agrees(x: Tensor, labels: Tensor) -> Tensor:
            if self.terms.task.has_masks:  # an image counts by the share of its pixels that agree
                p = self.extractor.probabilities(x, ensemble)
                return ((p.argmax(-1) == labels) & self.counted(p)).double().mean(1, keepdim=True)
            sure = labels != UNLABELLED  # no other row can agree
            p = self.extractor.probabilities(Rows(x, labels).take(sure).x, ensemble)
            is_same = (p.argmax(1) == labels[sure]) & self.counted(p)
            return sure.masked_scatter(sure, is_same)[:, None]

        if self.terms.shared_target_rows:
            found = agrees(self._target(given), given.notes["pseudo_labels"])
            return {"agreement": found.double().sum(0) / len(found)}
        count = self.rows.total(
            "agreement", lambda rows: agrees(rows.x, self._confident_labels(given.model, rows.x))
        )
        return {"agreement": (count / self.rows.count).clamp(0, 1)}

    def update(self, given: StepInput, memory: Tensors) -> Tensors:
        head_delta, fresh = self._trained_head_delta(given, memory), None
        if "agreement_total" in given.notes:
            total = float(given.notes["agreement_total"])
            # Rounded as it was summed, so that the weight tells no more than the total did.
            step = agreement_resolution(self.terms)
            own = step * round(float(self.agreement(given, memory)["agreement"]) / step)
            fresh = agreement_weight(own, total, len(given.opened["agreement"]), self.max_ratio)
        u = self.keep_weight(memory, fresh)
        for name in [name for name in memory if name.startswith(_TRAINED)]:
            del memory[name]
        return self.extractor.delta(given.model, u) | {"head": head_delta}

    def _target(self, given: StepInput) -> Tensor:
        assert given.target is not None
        if not (self._shared and self._shared[0].equal(given.target)):
            self._shared = given.target, self.extractor.prepare(given.target)
        return self._shared[1]

    def _ensemble(self, given: StepInput, memory: Tensors) -> Tensor:
        """Return the mean of all heads, with this site's newly trained one among them."""
        model, delta = given.model, self._trained_head_delta(given, memory)
        return ensemble_head(model | {"head": model["head"] + delta / self.sites}, self.sites)

    def _trained_head_delta(self, given: StepInput, memory: Tensors) -> Tensor:
        """Return the change to this site's head. Only a round's first call trains it."""
        start = torch.tensor([given.round, *given.model_digest])
        kept = in_group(memory, _TRAINED)
        if kept and kept["start"].equal(start):
            self.extractor.load(kept)
            return kept["head"]
        delta = self._train(given, memory)
        kept = self.extractor.state() | {"start": start, "head": delta}
        memory.update({_TRAINED + name: value for name, value in kept.items()})
        return delta

    def _train(self, given: StepInput, memory: Tensors) -> Tensor:
        extractor, model, n = self.extractor, given.model, self.sites
        extractor.load(model)
        if self.terms.has_fixed_features:  # nothing would draw the sites' own heads together
            own = extractor.trainable(model["head"])
            self.rows.fit("train", Objective(extractor, own))
            return own.detach().cpu().sub(model["head"])
        before = (model["initial_head"] + memory.get("head", 0)).float()
        own = extractor.trainable(before)
        # The frozen terms weigh `peer_weight` in all, shared evenly among the heads behind them.
        heads = [(n - 1, peer_head(model["head"], before, n))]
        if "target_head" in model:
            heads.append((1, model["target_head"]))
        each = self.options.peer_weight / sum(count for count, _ in heads)
        frozen = [(count * each, extractor.frozen(head)) for count, head in heads]
        # Heads of zeros, as in round 1, give no gradient. A strong view then only moves statistics.
        is_idle = not any(weight and head[:, :-1].any() for weight, head in frozen)
        if is_idle and self.terms.model.statistics == "pretrained":
            self.rows.fit("train", Objective(extractor, own))
        else:
            self.rows.fit("train", Objective(extractor, own, "both", frozen))
        return own.detach().cpu().sub(before)

    def _confident_labels(self, model: Tensors, x: Tensor) -> Tensor:
        """Return the broadcast model's labels for these rows, with -1 where it is unsure."""
        trained = self.extractor.state()
        self.extractor.load(model)
        p = self.extractor.probabilities(x, ensemble_head(model, self.sites))
        self.extractor.load(trained)
        labels = confident_labels(p, self.options.confidence)
        return labels.masked_fill(~self.counted(p), UNLABELLED)
