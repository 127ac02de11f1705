"""The site's half of each method. Its twin is in `coordinator/methods`."""

from secure_fed.clients.methods.base import SiteMethod
from secure_fed.clients.methods.copa import Copa
from secure_fed.clients.methods.fedavg import FedAvg
from secure_fed.clients.methods.gala import Gala

METHODS: dict[str, type[SiteMethod]] = {
    "copa": Copa,
    "copa-dg": Copa,
    "gala": Gala,
    "fedavg": FedAvg,
}
