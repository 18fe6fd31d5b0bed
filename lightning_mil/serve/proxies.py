"""Telling a request that a proxy on this machine has passed on from one that began here."""

import ipaddress
from functools import lru_cache

import psutil
from starlette.requests import HTTPConnection

PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
# By default, nginx and its forks send a loopback Host and add no header.
SILENT_PROXIES = ("nginx", "openresty", "angie")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def may_be_proxied(request: HTTPConnection) -> bool:
    # nginx speaks HTTP/1.0 until 1.29.7, which also shows one whose process cannot be seen.
    if request.scope["http_version"] == "1.0" or any(n in request.headers for n in PROXY_HEADERS):
        return True
    if not (request.client and is_loopback(request.client.host)):  # called within this process
        return False
    proxies = _silent_proxies(frozenset(psutil.pids()))
    return bool(proxies) and not _senders(request).isdisjoint({*proxies, None})


@lru_cache(1)
def _silent_proxies(pids: frozenset[int]) -> frozenset[int]:
    """Their process ids. They are looked up again whenever the machine's ``pids`` change."""
    names = {each.pid: each.info["name"] or "" for each in psutil.process_iter(["name"])}
    return frozenset(pid for pid, name in names.items() if name.lower().startswith(SILENT_PROXIES))


def _senders(request: HTTPConnection) -> set[int | None]:
    """The processes at the connection's other end. None is one that this user cannot see."""
    ports = [request.scope[end][1] for end in ("client", "server")]
    try:
        sockets = psutil.net_connections("tcp")
    except psutil.AccessDenied:
        return {None}
    connected = (each for each in sockets if each.laddr and each.raddr)
    return {each.pid for each in connected if [each.laddr[1], each.raddr[1]] == ports} or {None}
