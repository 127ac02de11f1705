"""A study's keys, with their types and ranges. `docs/reference/study.md` explains them.

A key with no default here either is required or gets its default from `study/defaults.py`.
A method declares the keys of its own section.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from secure_fed.protocols import backends
from secure_fed.protocols.messages import COORDINATOR, Phase
from secure_fed.study.keys.analyses import MAX_ANALYSES, AnalysisKeys
from secure_fed.study.keys.data_keys import MAX_IMAGE_SIZE, Data, FileLayout
from secure_fed.study.keys.encoders import EncoderKeys, EncoderSource
from secure_fed.study.keys.section import (
    BatchSize,
    Epochs,
    Epsilon,
    Fraction,
    KeySection,
    LocalPath,
    Plugin,
    Positive,
    Probability,
    Rows,
    Seconds,
    Sha256,
    Share,
    Weight,
)

FORMAT = 2
NETWORK_SECTIONS = ("model", "training")  # an analysis ignores them

if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[backends.NAMES]


class Holder(KeySection):
    """A party with data: at a path, or in a Dataset that was given from Python."""

    path: LocalPath | None = None
    dataset: Plugin | None = None
    data: str | None = None  # the data set's name at a standing party, which only `submit` reads

    @property
    def source(self) -> Path | str | None:
        return self.dataset or self.path


class SiteKeys(Holder):
    rows: Rows
    encoding: str | None = None
    layout: FileLayout = FileLayout()
    epsilon: Positive | None = None
    card: str | None = None

    def reading(self, data: Data) -> Data:
        """Return the `[data]` section, with the encoding and layout of this site's file."""
        return data.for_file(self.encoding, self.layout)


class CoordinatorKeys(KeySection):
    card: str | None = None


class Deployment(KeySection):
    join_seconds: Seconds = 86_400.0
    training_seconds: Seconds = 3600.0
    phase_seconds: Seconds = 600.0
    reconnect_seconds: Seconds = 60.0
    keepalive_seconds: Annotated[float, Field(ge=1, le=3600)] = 20.0


class Target(Holder):
    share: bool = False
    private: bool = False
    adapt: bool | None = None
    unseen: bool = False
    rows: Rows | None = None


class Evaluation(Holder):
    holdout: Annotated[float, Field(ge=0, le=0.5)]
    threshold: Probability | None = None


# An infinite ε is stored as None, since JSON cannot write infinity.
_FINITE = AfterValidator(lambda epsilon: None if epsilon == math.inf else epsilon)


class StartKeys(KeySection):
    """The pin of the model that a study starts from, and the privacy that it had."""

    sha256: Sha256
    study: Sha256 | None = None
    privacy: Literal["dp", "none", "unknown"] = "unknown"
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0)] | None = None
    unit: Literal["row", "patient"] | None = None
    shared_noise: bool = False
    epsilon_if_all_collude: Positive | None = None
    saw_target: bool = True  # it, or a model that it started from, may have learnt from a target


class ModelKeys(KeySection):
    name: Literal[
        "cnn",
        "mlp",
        "resnet18",
        "resnet50",
        "resnet101",
        "digit5",
        "conv4",
        "dinov2-small",
        "hog",
        "unet",
        "cnn1d",
        "spectra",
        "linear",
        "e5-small",
        "encoder",
        "custom",
    ]
    norm: Literal["hbin", "group-hbin", "batch", "layer", "fixed"] | None = None
    width: Annotated[int, Field(ge=2, le=2**20)] | None = None
    initial_scale: Annotated[float, Field(ge=0.01, le=10)] | None = None
    freeze: Literal["none", "stem", "stage1", "stage2", "stage3", "all"] | None = None
    hbin_stages: list[Literal["stem", "stage1", "stage2", "stage3", "stage4"]] | None = None
    pretraining: Literal["auto", "timm", "torchvision"] | None = None
    statistics: Literal["pretrained", "batch"] | None = None
    colour: Literal["kept", "muted"] | None = None
    weights: LocalPath | None = None
    sha256: Sha256 | None = None
    encoder: EncoderKeys | None = None
    lora_rank: Annotated[int, Field(ge=1, le=256)] | None = None
    extractor: Plugin | None = None
    start_from: LocalPath | None = None
    start: StartKeys | None = None


class Training(KeySection):
    epochs: Epochs
    batch_size: BatchSize
    learning_rate: Positive
    head_rate_factor: Annotated[float, Field(ge=1, le=100)] = 1.0
    target_batch_size: BatchSize
    target_learning_rate: Positive
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: Fraction = 0.9
    weight_decay: Weight
    decay_every: Annotated[int, Field(ge=1)] | None = None
    augment: bool
    balance_classes: bool = False
    crop: Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)] | None = None
    cutout: bool | None = None
    strong_view: Plugin | None = None


class Aggregation(KeySection):
    backend: BackendName = backends.DEFAULT
    threshold: int
    max_weight_ratio: Annotated[float, Field(ge=1, le=100)] = 4.0
    bits: Literal[16, 32] = 32
    update_bound: Positive = 32.0
    statistics_bound: Positive = 4096.0
    max_target_step: Positive = 0.25


class Privacy(KeySection):
    epsilon: Annotated[Epsilon | None, _FINITE] = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    clip_norm: Positive = 1.0
    refreshes: Annotated[int, Field(ge=0, le=10_000)] = 2
    weights_share: Share = 0.04
    head_share: Share = 0.15
    evaluation_share: Share = 0.15
    physical_batch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    noise: Literal["own", "shared"] = "own"
    colluders: Annotated[int, Field(ge=0)] = 1
    min_cell: Annotated[int, Field(ge=1, le=10**6)] = 10


class Weighting(KeySection):
    """How an earlier analysis's probabilities of treatment become weights."""

    estimand: Literal["ATE", "ATT", "ATO"] = "ATE"
    stabilised: bool = False
    limit: Positive | None = None


class PlannedDropout(KeySection):
    site: str
    round: Annotated[int, Field(ge=1)]
    step: str | None = None
    phase: Phase = Field(default=Phase.MASKED_INPUT, strict=False)


class SimulationKeys(KeySection):
    dropouts: list[PlannedDropout] = []
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None


class Settings(KeySection):
    """A study's checked keys. Only the `study` package reads them; other code reads the plan."""

    format: Literal[2] = 2
    purpose: Annotated[str, Field(max_length=2000)] | None = None
    method: str
    formula: str | None = None
    where: str | None = None
    weights: str | None = None
    weighting: Weighting | None = None
    analyses: Annotated[list[AnalysisKeys], Field(max_length=MAX_ANALYSES)] | None = None
    rounds: Annotated[int, Field(ge=1, le=10_000)]
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["frozen", "full", "mixed", "auto"] = "frozen"
    data: Data
    sites: dict[str, SiteKeys]
    target: Target | None = None
    evaluation: Evaluation
    model: ModelKeys
    training: Training
    aggregation: Aggregation
    privacy: Privacy = Privacy()
    coordinator: CoordinatorKeys = CoordinatorKeys()
    deployment: Deployment = Deployment()
    simulation: SimulationKeys = SimulationKeys()

    def model_post_init(self, context: Any) -> None:
        """Tell `data` where the tokenizer is, since a file is read from that section alone."""
        if self.model.encoder:
            self.data._encoder = EncoderSource(self.model.encoder, self.model.weights)

    @property
    def private(self) -> bool:
        return self.privacy.epsilon is not None

    @property
    def pins(self) -> dict[str, str | None]:
        """Each party's card, where it is enrolled."""
        return {COORDINATOR: self.coordinator.card} | {n: s.card for n, s in self.sites.items()}

    @property
    def plugins(self) -> dict[str, str]:
        """The names of the user's own code that a site would run, by dotted key."""
        named = {
            "data.reader": self.data.reader,
            "model.extractor": self.model.extractor,
            "training.strong_view": self.training.strong_view,
        }
        return {key: name for key, name in named.items() if name}

    def shared_keys(self) -> dict[str, Any]:
        """Return the keys that all parties share, without paths, hardware or staged dropouts."""
        local: dict[str, Any] = {
            "device": True,
            "precision": True,
            "simulation": True,
            "privacy": {"physical_batch_size"},
            "sites": {"__all__": {"path", "dataset", "data", "encoding", "layout"}},
            "data": {"encoding"},
            "model": {"weights", "start_from"},
            "target": {"path", "dataset", "data", "unseen"},
            "evaluation": {"path", "dataset", "data"},
        }
        return self.model_dump(mode="json", exclude=local, exclude_none=True)
