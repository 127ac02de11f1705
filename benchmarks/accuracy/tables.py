"""What each table runs. The first row of a table is its baseline."""

from dataclasses import dataclass, field
from functools import partial

from benchmarks.accuracy.shifted_digits import SHUFFLED, shifted_study
from benchmarks.studies import DIGITS, OFFICE, digits_study, office_study

TUNED_ON = ("mnistm", "svhn")
SHIFTED_TARGETS = ("mnistm", "svhn", "usps")

DATA_SETS = {
    "digits": digits_study,
    "shifted": shifted_study,
    "shuffled": partial(shifted_study, shuffled=SHUFFLED),
    "office": office_study,
}


@dataclass(frozen=True)
class Row:
    """`reference` names a plaintext form in `references.py`. Without one, the product runs."""

    method: str
    keys: dict = field(default_factory=dict)
    reference: str | None = None
    seeds: int = 1


@dataclass(frozen=True)
class Table:
    data: str
    targets: tuple[str, ...]
    rows: dict[str, Row]


STRONG = {"training.augment": True}
NO_BALANCE = {"gala.balance_weight": 0.0}
UNSHARPENED = {"gala.sharpen": 1.0}
IGD_OFF = NO_BALANCE | {"gala.igd_weight": 0.0}
PAPER_LOSS = {"gala.igd": "paper"}
AS_PUBLISHED = PAPER_LOSS | {"gala.igd_weight": 1.0, "gala.warmup": 0.0}
PREDICTED = {"gala.centroids": "predicted"}
EQUAL_WEIGHTS = {"gala.temperature": 0.0}
EQUAL_EPOCHS = {"rounds": 12 * 17 // 2}

TABLES = {
    "digits": Table(
        "digits",
        DIGITS,
        {
            "FedAvg": Row("fedavg", reference="fedavg"),
            "FedAvg, strong views": Row("fedavg", STRONG, "fedavg"),
            "FACT": Row("gala", AS_PUBLISHED, "fact"),
            "KD3A": Row("gala", reference="kd3a"),
            "`copa-dg`": Row("copa-dg"),
            "COPA, paper form": Row("copa", reference="copa", seeds=3),
            "`copa`": Row("copa", seeds=3),
            "GALA, paper form and loss": Row("gala", PAPER_LOSS | PREDICTED, "gala"),
            "GALA, paper form, our loss": Row("gala", reference="gala", seeds=3),
            "`gala`, IGD off": Row("gala", IGD_OFF, seeds=3),
            "`gala`": Row("gala", seeds=3),
            "Pooled sources": Row("gala", reference="pooled"),
            "Target's labels (ceiling)": Row("gala", reference="ceiling"),
        },
    ),
    "copa-parts": Table(
        "digits",
        TUNED_ON,
        {
            "`copa`": Row("copa"),
            "No HBIN": Row("copa", {"model.norm": "batch"}),
            "No frozen heads": Row("copa", {"copa.peer_weight": 0.0}),
            "No agreement weights": Row("copa", {"aggregation.max_weight_ratio": 1.0}),
        },
    ),
    "gala-parts": Table(
        "digits",
        TUNED_ON,
        {
            "`gala`": Row("gala"),
            "No HBIN": Row("gala", {"model.norm": "batch"}),
            "No MDMGB+": Row("gala", EQUAL_WEIGHTS),
            "No IGD": Row("gala", IGD_OFF),
            "The paper's IGD alone": Row("gala", PAPER_LOSS),
            "IGD across views alone": Row("gala", NO_BALANCE | UNSHARPENED),
            "The paper's IGD, sharpened": Row("gala", PAPER_LOSS | {"gala.sharpen": 2.0}),
            "The balance term alone": Row("gala", {"gala.igd_weight": 0.0}),
            "No sharpening": Row("gala", UNSHARPENED),
            "No balance term": Row("gala", NO_BALANCE),
        },
    ),
    "many-sources": Table(
        "shifted",
        SHIFTED_TARGETS,
        {
            "FACT": Row("gala", AS_PUBLISHED, "fact"),
            "FACT, gentle": Row("gala", PAPER_LOSS, "fact"),
            "FACT, gentle, equal site-epochs": Row("gala", PAPER_LOSS | EQUAL_EPOCHS, "fact"),
            "`gala`": Row("gala"),
        },
    ),
    "shuffled-labels": Table(
        "shuffled",
        SHIFTED_TARGETS,
        {
            "Equal weights": Row("gala", EQUAL_WEIGHTS, seeds=3),
            "MDMGB+, predicted centroids": Row("gala", PREDICTED),
            "MDMGB+": Row("gala", seeds=3),
        },
    ),
    "office": Table(
        "office",
        OFFICE,
        {
            "`fedavg`": Row("fedavg"),
            "`copa-dg`": Row("copa-dg"),
            "`copa`": Row("copa"),
            "`gala`": Row("gala"),
            "`fedavg`, ε = 3": Row("fedavg", {"privacy.epsilon": 3}),
            "`copa`, ε = 3": Row("copa", {"privacy.epsilon": 3}),
            "`gala`, ε = 3": Row("gala", {"privacy.epsilon": 3}),
        },
    ),
}
