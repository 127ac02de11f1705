"""Methods in plaintext, where the server holds every site's model.

They use the product's readers, networks, strong views and optimiser, and take their
hyper-parameters from a study. Each returns the heads whose mean probability is its prediction,
and leaves its extractor loaded.
"""

import torch
import torch.nn.functional as F

from benchmarks.accuracy.kd3a import GATES, consensus_focus, knowledge_vote
from secure_fed.clients.dataset import load_site_data
from secure_fed.coordinator.dataset import load_coordinator_data
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.heads import confident_labels, logits
from secure_fed.learning.losses import group_discrepancy, imbalance, wanted_mix
from secure_fed.learning.machine import seeded
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import SgdTrainer, TrainingJob
from secure_fed.learning.weights import class_sums, memberships, similarity, unit_length
from secure_fed.tasks.base import UNLABELLED


def mean_of(states, weights):
    return {
        name: sum(float(w) * state[name] for w, state in zip(weights, states, strict=True))
        for name in states[0]
    }


def mean_prediction(features, heads, weights=None):
    each = torch.stack([logits(features, head).softmax(1) for head in heads])
    if weights is None:
        return each.mean(0)
    return torch.tensordot((weights / weights.sum()).to(each), each, 1)


class Reference:
    def __init__(self, settings):
        self.settings, self.extractor = settings, Extractor(settings)
        self.sites = {
            name: load_site_data(settings, name, site.path).train.as_tensors()
            for name, site in settings.sites.items()
        }
        assert settings.model.freeze != "all", "the references train on rows, not on features"
        server = load_coordinator_data(settings)
        self.target = None if server.target is None else torch.from_numpy(server.target)
        self.scored = server.scored.as_tensors()
        self.rounds = range(1, settings.rounds + 1)

    def accuracy(self, form):
        heads, scored = getattr(self, form)(), self.scored
        predicted = mean_prediction(self.extractor.features(scored.x), heads).argmax(1)
        return float((predicted == scored.y).double().mean())

    def _trainer(self, party):
        return SgdTrainer(self.settings, party, self.settings.seed)

    def _train(self, party, round_, rows, state, head, frozen=None):
        """One party's epochs from `state` and `head`. Returns the new two."""
        extractor, training = self.extractor, self.settings.training
        extractor.load(state)
        head = extractor.trainable(head)
        objective = Objective(extractor, head, "mixed" if training.augment else "plain")
        if frozen is not None:
            peers = [(1.0, extractor.frozen(peer)) for peer in frozen]
            objective = Objective(extractor, head, "both", peers)
        job = TrainingJob("target" if party == "coordinator" else "train", round_, training.epochs)
        self._trainer(party).fit(job, objective, rows)
        return extractor.state(), head.detach().cpu()

    def _tune_head(self, site, round_, head):
        rows, head = self.sites[site], self.extractor.trainable(head)
        features = Rows(self.extractor.features(rows.x), rows.y)
        job = TrainingJob("head", round_, self.settings.options.head_epochs)
        self._trainer(site).fit(job, Objective(None, head), features)
        return head.detach().cpu()

    def _federate(self, parties):
        state, head = self.extractor.state(), self.extractor.initial_head
        shares = torch.tensor([len(rows) for rows in parties.values()], dtype=torch.float32)
        shares /= shares.sum()
        for round_ in self.rounds:
            trained = [self._train(n, round_, rows, state, head) for n, rows in parties.items()]
            state = mean_of([own for own, _ in trained], shares)
            head = torch.tensordot(shares, torch.stack([own for _, own in trained]), 1)
        self.extractor.load(state)
        return [head]

    def fedavg(self):
        return self._federate(self.sites)

    def pooled(self):
        return self._federate({"pool": Rows.join(self.sites.values())})

    def ceiling(self):
        """Trained on the target's own labels, for as many steps as the pooled sources get."""
        own = load_site_data(
            self.settings, next(iter(self.sites)), self.settings.target.path
        ).train.as_tensors()
        return self._federate({"target": Rows.join([own] * len(self.sites))})

    def copa(self):
        extractor, target = self.extractor, self.target
        state, heads = extractor.state(), dict.fromkeys(self.sites, extractor.initial_head)
        for round_ in self.rounds:
            trained = {
                site: self._train(
                    *(site, round_, rows, state, heads[site]),
                    [head for name, head in heads.items() if name != site],
                )
                for site, rows in self.sites.items()
            }
            heads |= {site: head for site, (_, head) in trained.items()}
            states, predictions = [own for own, _ in trained.values()], []
            for own in states:
                extractor.load(own)
                predictions.append(mean_prediction(extractor.features(target), heads.values()))
            predictions = torch.stack(predictions)
            labels = confident_labels(predictions.mean(0), self.settings.options.confidence)
            agreed = (predictions.argmax(2) == labels).sum(1)
            state = mean_of(states, (agreed / agreed.sum().clamp(min=1)).softmax(0))
            if (labels != UNLABELLED).sum() > 1:
                peers = [heads[site] for site in self.sites]
                start = heads.get("coordinator", torch.stack(peers).mean(0))
                confident = Rows(target, labels).labelled()
                state, heads["coordinator"] = self._train(
                    "coordinator", round_, confident, state, start, peers
                )
        extractor.load(state)
        return list(heads.values())

    def kd3a(self):
        """The mean takes in the norms' statistics too, which is the authors' BatchNorm MMD."""
        extractor, target = self.extractor, self.target
        state, head = extractor.state(), extractor.initial_head
        for round_ in self.rounds:
            trained = [self._train(n, round_, rows, state, head) for n, rows in self.sites.items()]
            predictions = []
            for own, own_head in trained:
                extractor.load(own)
                predictions.append(extractor.probabilities(target, own_head))
            predictions = torch.stack(predictions)
            gate = GATES[0] + (GATES[1] - GATES[0]) * (round_ - 1) / self.settings.rounds
            labels, support = knowledge_vote(predictions, gate)
            trained.append(self._distil(round_, state, head, labels, support > 0))
            share = (support > 0).float().mean()[None] / len(trained)
            weights = torch.cat([(1 - share) * consensus_focus(predictions, gate), share])
            state = mean_of([own for own, _ in trained], weights)
            head = torch.tensordot(weights, torch.stack([own for _, own in trained]), 1)
        extractor.load(state)
        return [head]

    def _distil(self, round_, state, head, labels, agreed):
        """An epoch on the target's voted labels, with mixup. Returns the new state and head."""
        extractor, wanted = self.extractor, F.one_hot(labels, len(head)).float()
        extractor.load(state)
        head = extractor.trainable(head)

        def loss(x, places, generator):
            share = float(torch.rand(3, generator=generator).median())  # Beta(2, 2)
            other, places = torch.randperm(len(x), generator=generator), places.cpu()
            mixed = wanted[places[other]].lerp(wanted[places], share).to(x)
            scores = logits(extractor(x[other].lerp(x, share)), head)
            return (F.cross_entropy(scores, mixed, reduction="none") * agreed[places].to(x)).mean()

        job, parameters = TrainingJob("target", round_, 1), [*extractor.parameters(), head]
        rows = Rows(self.target, torch.arange(len(labels)))
        self._trainer("coordinator").descend(job, parameters, loss, rows)
        return extractor.state(), head.detach().cpu()

    def gala(self):
        """Unclipped softmax weights, freely drawn groups, and means of probabilities."""
        return self._discrepancy_rounds(lambda order: sorted(order), self._likeness)

    def fact(self):
        return self._discrepancy_rounds(lambda order: order[:2], lambda site, head: 0.0)

    def _likeness(self, site, head):
        def centroids(x, y=None):
            features = self.extractor.features(x)
            p = logits(features, head).softmax(1)
            if y is not None and self.settings.options.centroids == "labelled":
                p = memberships(p, y)
            return unit_length(class_sums(features, p))

        if site == min(self.sites):
            self._target_centroids = centroids(self.target)
        own = centroids(self.sites[site].x, self.sites[site].y)
        return self.settings.options.temperature * float(
            similarity(own, self._target_centroids).sum()
        )

    def _discrepancy_rounds(self, choose, score):
        extractor, names, head = self.extractor, list(self.sites), self.extractor.initial_head
        for round_ in self.rounds:
            generator = seeded(self.settings.seed, "groups", round_)
            sites = choose([names[n] for n in torch.randperm(len(names), generator=generator)])
            weights = torch.tensor([score(site, head) for site in sites]).softmax(0)
            state = extractor.state()
            trained = [self._train(site, round_, self.sites[site], state, head) for site in sites]
            extractor.load(mean_of([own for own, _ in trained], weights))
            tuned = zip(sites, trained, strict=True)
            heads = torch.stack([self._tune_head(site, round_, own) for site, (_, own) in tuned])
            head = torch.tensordot(weights, heads, 1)
            if round_ > self.settings.options.warmup * self.settings.rounds:
                halves = torch.randperm(len(sites), generator=generator).tensor_split(2)
                self._agree(
                    round_, head, [(extractor.frozen(heads[h]), weights[h]) for h in halves]
                )
        return [head]

    def _agree(self, round_, head, groups):
        extractor, gala, target = self.extractor, self.settings.options, self.target
        mix = extractor.frozen(wanted_mix(extractor.probabilities(target, head), gala.balance))

        def loss(x, _, generator):
            with torch.set_grad_enabled(gala.igd == "paper"):
                plain = extractor(x)
            other = plain if gala.igd == "paper" else extractor(extractor.strong_view(x, generator))
            p, q = mean_prediction(plain, *groups[0]), mean_prediction(other, *groups[1])
            p = F.normalize(p**gala.sharpen, p=1)
            apart, uneven = group_discrepancy(p, q), imbalance(q, mix)
            return gala.igd_weight * apart + gala.balance_weight * uneven

        rows = Rows(target, torch.full((len(target),), UNLABELLED))
        job = TrainingJob("target", round_, gala.target_epochs)
        self._trainer("coordinator").descend(job, extractor.parameters(), loss, rows)
