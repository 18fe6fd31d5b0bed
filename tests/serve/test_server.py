"""The guard of the app: other sites, proxies, tokens and large requests."""

import socket
from pathlib import Path

import pytest
from fastapi import Request
from fastapi.testclient import TestClient

from lightning_mil import InputError
from lightning_mil.serve.access import TOKEN_VARIABLE
from lightning_mil.serve.server import Address, guarded_app, run

TOKEN = "a-secret-of-some-length"


def client_of(address, url="http://127.0.0.1:8000"):
    """It calls the app in this process, so nothing listens and no name is looked up."""
    app = guarded_app(address, largest_request=100)

    @app.post("/echo")
    def echo(words: list[str]):
        if not words:
            raise InputError("There are no words.")
        return words

    @app.get("/name")
    def name(request: Request):
        return request.state.reviewer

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
        {"Referer": "https://moderation.example/"},
        *({name: "a proxy"} for name in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Via")),
    ],
)
def test_other_sites_and_proxies_are_refused(headers):
    assert client_of(Address()).post("/echo", json=["a"], headers=headers).status_code == 403


def test_another_address_needs_a_token(monkeypatch):
    for host in ("0.0.0.0", "::", "", "moderation.example"):
        with pytest.raises(InputError, match=TOKEN_VARIABLE):
            Address(host)
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    with pytest.raises(InputError, match="16 or more ASCII"):
        Address("0.0.0.0")
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    address = Address("0.0.0.0")
    assert TOKEN not in repr(address.access)
    client = client_of(address, "http://moderation.example")
    for given, status in {"": 401, "Bearer x": 401, TOKEN: 401, f"Bearer {TOKEN}": 200}.items():
        answer = client.post("/echo", json=["a"], headers={"Authorization": given})
        assert answer.status_code == status
    assert client.get("/openapi.json").status_code == 401


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_token_names_its_reviewer_and_nobody_else_can_take_that_name(encoding, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    rows = "Token;Reviewer\r\n0012345678901234567890; Zoë \r\n;\r\n=a+token/with=signs;Bo\r\n"
    Path("team.csv").write_text(rows, encoding, newline="")
    client = client_of(Address("0.0.0.0", reviewers="team.csv"), "http://moderation.example")

    def name_of(token, stated):
        headers = {"Authorization": f"Bearer {token}", "X-Reviewer": stated}
        answer = client.get(
            "/name", headers=headers | {"Origin": "https://moderation.example:8443"}
        )
        return answer.json() if answer.is_success else answer.status_code

    assert name_of("0012345678901234567890", "Bo") == "Zoë"
    assert name_of("=a+token/with=signs", "") == "Bo"
    stated = {"": "", "%20C%C3%A9": "Cé", "bo": 401, "a%00": 401, "a" * 101: 401}
    assert {name: name_of(TOKEN, name) for name in stated} == stated


@pytest.mark.parametrize(
    ("reviewers", "cause"),
    [
        ({"Ann": "short"}, "token of 'Ann' must have 16"),
        ({"Ann": TOKEN, "Bo": TOKEN}, "given twice"),
        ({"Ann": TOKEN, "ann": TOKEN + "2"}, "each reviewer once"),
        ({"": TOKEN}, "each reviewer once"),
        ({}, "each reviewer once"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_unusable_tokens_are_refused_and_never_shown(reviewers, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        Address(reviewers=reviewers)
    assert TOKEN not in str(refusal.value)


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
            run(guarded_app(address), address)
