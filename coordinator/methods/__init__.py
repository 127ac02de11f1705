"""The coordinator's half of each method. Its twin is in `clients/methods`."""

from coordinator.methods.base import Method
from coordinator.methods.copa import Copa, CopaDg
from coordinator.methods.fedavg import FedAvg
from coordinator.methods.gala import Gala

METHODS: dict[str, type[Method]] = {
    "copa": Copa,
    "copa-dg": CopaDg,
    "gala": Gala,
    "fedavg": FedAvg,
}
