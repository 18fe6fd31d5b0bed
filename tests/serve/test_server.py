"""The guard of every app that the package serves."""

import socket

import pytest
from fastapi.testclient import TestClient

from lightning_mil import InputError
from lightning_mil.serve.server import TOKEN_VARIABLE, Address, guarded_app, run

TOKEN = "a-secret-of-some-length"


def client_of(address, url="http://127.0.0.1:8000"):
    """It calls the app in this process, so nothing listens and no name is looked up."""
    app = guarded_app("Echo", address, largest_request=100)

    @app.post("/echo")
    def echo(words: list[str]):
        if not words:
            raise InputError("There are no words.")
        return words

    return TestClient(app, base_url=url)


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:9", "[::1]:8000", "LOCALHOST"])
def test_this_machine_is_served(host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    answer = client_of(Address()).post("/echo", json=["a"], headers=headers)
    assert answer.json() == ["a"]
    assert "default-src 'none'" in answer.headers["content-security-policy"]
    assert "unsafe" not in answer.headers["content-security-policy"]


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": host} for host in ("other.example", "localhost.other.example", "[", "")),
        *({"Origin": o} for o in ("http://other.example", "null", "http://127.0.0.1:8001")),
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_sites_are_refused(headers):
    assert client_of(Address()).post("/echo", json=["a"], headers=headers).status_code == 403


def test_another_address_needs_a_token(monkeypatch):
    for host in ("0.0.0.0", "::", "", "moderation.example"):
        with pytest.raises(InputError, match=TOKEN_VARIABLE):
            Address(host)
    with pytest.raises(InputError, match="16 or more"):
        Address("0.0.0.0", token="short")
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    address = Address("0.0.0.0")
    assert TOKEN not in repr(address)
    client = client_of(address, "http://moderation.example")
    for given, status in {"": 401, "Bearer x": 401, TOKEN: 401, f"Bearer {TOKEN}": 200}.items():
        answer = client.post("/echo", json=["a"], headers={"Authorization": given})
        assert answer.status_code == status
    assert client.get("/openapi.json").status_code == 401


def test_a_large_or_bad_request_is_refused():
    client, kind = client_of(Address()), {"Content-Type": "application/json"}
    assert client.post("/echo", json=["a" * 100]).status_code == 413
    in_chunks = iter([b'["', b"a" * 100, b'"]'])
    assert client.post("/echo", content=in_chunks, headers=kind).status_code == 413
    answer = client.post("/echo", json=[])
    assert (answer.status_code, answer.json()) == (422, {"detail": "There are no words."})


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(port=taken.getsockname()[1])
        with pytest.raises(InputError, match="another --port"):
            run(guarded_app("Echo", address), address)
