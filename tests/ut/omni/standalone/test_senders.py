"""Address checks alone: nothing here opens a connection or asks a resolver."""

import asyncio
import socket

import pytest

from kv_patches.omni.standalone.senders import AllowedSenders


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    names = []

    def getaddrinfo(name, *_):
        names.append(name)
        if name != "thinker.test":
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("203.0.113.9", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


def allows(host, *listed):
    return asyncio.run(AllowedSenders.parse(listed).allows(host))


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1", "LocalHost"])
def test_loopback_is_always_allowed(host):
    assert allows(host)


@pytest.mark.parametrize(
    "host", ["192.0.2.1", "0.0.0.0", "::", "::1%a", "127.1", "2130706433", "127.0.0.1.test", "localhost.test"]
)
def test_nothing_else_is_by_default_and_a_clients_name_is_not_resolved(host, looked_up):
    assert not allows(host)
    assert looked_up == []


@pytest.mark.parametrize(
    "listed",
    [
        ["192.0.2.0/25,Thinker.Test,2001:db8::/64"],
        ["192.0.2.0/25", "thinker.test.", "[2001:db8::7]"],
        [" 192.0.2.77/25 , THINKER.TEST;  2001:DB8::/64, gone.test,"],
    ],
)
def test_hosts_and_ranges_are_read_as_people_type_them(listed):
    for host in ("192.0.2.127", "::ffff:192.0.2.1", "thinker.test", "203.0.113.9", "2001:db8::7"):
        assert allows(host, *listed), host
    for host in ("192.0.2.128", "a.thinker.test", "203.0.113.10", "2001:db9::7"):
        assert not allows(host, *listed), host


@pytest.mark.parametrize("entry", ["192.0.2.0/33", "192.0.2.256", "192.0.2", "a.test:80", "http://a", "*"])
def test_a_bad_entry_is_named(entry):
    with pytest.raises(ValueError, match="--allowed-senders") as error:
        AllowedSenders.parse([f"192.0.2.1,{entry}"])
    assert repr(entry) in str(error.value)
