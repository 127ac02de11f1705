"""The site's half of each method. Its twin is in `coordinator/methods`."""

from clients.methods.base import SiteMethod
from clients.methods.copa import Copa
from clients.methods.fedavg import FedAvg
from clients.methods.gala import Gala

METHODS: dict[str, type[SiteMethod]] = {
    "copa": Copa,
    "copa-dg": Copa,
    "gala": Gala,
    "fedavg": FedAvg,
}
