"""Make, once in a fork server, the slow imports that each of its processes would make again.

Only imports belong here. A thread, a connection or a random draw would be copied into every run.
"""

import gc
from contextlib import suppress
from importlib import import_module

from secure_fed.plan import registry

_IMPORTED_ON_FIRST_USE = (
    "dp_accounting.pld.pld_privacy_accountant",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "secure_fed.app.cli",  # each new process loads the main module again
    "secure_fed.clients.alone",
    "secure_fed.coordinator.scoring",
    "secure_fed.data.masked_images",
    "secure_fed.privacy.trainer",
    "secure_fed.runtime.network_assembly",
    "secure_fed.runtime.torch_readiness",
    "torch._dynamo",  # torch's optimisers need it
)


def warm_up() -> None:
    """Import what runs will need, as far as it is installed."""
    for name in _IMPORTED_ON_FIRST_USE:
        with suppress(ImportError):
            import_module(name)
    for method in registry.at_hand():
        with suppress(ValueError):  # a half that needs a package which is absent
            method.half("site")
            method.half("coordinator")
    gc.freeze()  # so that a collection in a run does not copy all that it shares with the server
