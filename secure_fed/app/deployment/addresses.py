"""Parse the addresses that a user types. No error quotes one, since it may hold a password."""

import os
from urllib.parse import unquote

from secure_fed.errors import InputError
from secure_fed.transport.rpc.route import PASSWORD_VARIABLE, Address, Route


def address_of(text: str, option: str) -> Address:
    """Parse HOST:PORT. Raises `InputError`, which names `option`, if the text is anything else."""
    try:
        return Address.parse(text)
    except ValueError:
        raise InputError(f"{option} is not an address; write HOST:PORT, and nothing more") from None


def route_of(coordinator: str, proxy: str | None) -> Route:
    """Return the route to the coordinator, through a proxy if one is given.

    `proxy` has the form [USER[:PASSWORD]@]HOST:PORT. If it names a user but no password, the
    password is taken from the environment.
    """
    address = address_of(coordinator, "--coordinator")
    if proxy is None:
        return Route(address)
    for name in ("no_proxy", "no_grpc_proxy"):  # gRPC would let these overrule --proxy
        os.environ.pop(name, None)
    login, _, host = proxy.removeprefix("http://").removesuffix("/").rpartition("@")
    user, colon, typed = login.partition(":")
    password = unquote(typed) if colon else os.environ.get(PASSWORD_VARIABLE)
    if login and password is None:
        raise InputError(f"--proxy names a user; put the password in ${PASSWORD_VARIABLE}")
    through = address_of(host, "--proxy")
    return Route(address, through, f"{unquote(user)}:{password}" if login else None)
