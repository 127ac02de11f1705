"""The coordinator's half of each method. Its twin is in `clients/methods`."""

from secure_fed.coordinator.methods.base import Method
from secure_fed.coordinator.methods.copa import Copa, CopaDg
from secure_fed.coordinator.methods.fedavg import FedAvg
from secure_fed.coordinator.methods.gala import Gala

METHODS: dict[str, type[Method]] = {
    "copa": Copa,
    "copa-dg": CopaDg,
    "gala": Gala,
    "fedavg": FedAvg,
}
