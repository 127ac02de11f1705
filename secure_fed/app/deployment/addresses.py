"""Addresses as they are typed. No message repeats one, since a proxy's may hold a password."""

import os
from urllib.parse import unquote

from secure_fed.errors import InputError
from secure_fed.transport.rpc.route import PASSWORD_VARIABLE, Address, Route


def address_of(text: str, option: str) -> Address:
    """From HOST:PORT."""
    try:
        return Address.parse(text)
    except ValueError:
        raise InputError(f"{option} is not an address; write HOST:PORT, and nothing more") from None


def route_of(coordinator: str, proxy: str | None) -> Route:
    """`proxy` is [USER[:PASSWORD]@]HOST:PORT. A password that it lacks is the environment's."""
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
