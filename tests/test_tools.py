"""The web tools against a loopback server of our own. Refusals are checked with no connection at all."""

import itertools
import socket
import time
from unittest import mock

import pytest
from servers import serving

from clagent import InputError, ToolError
from clagent.config.agents import Tools
from clagent.tools.registry import make_tools

HTML = {"Content-Type": "text/html; charset=cp1252"}


def drip():
    for _ in range(400):
        yield b"x"
        time.sleep(0.05)


def site(request):
    path, _, rest = request.path[1:].partition("?")
    return {
        "page": (200, HTML, "<script>x()</script><p>Café <a href='/next'>on</a></p>".encode("cp1252")),
        "go": (302, {"Location": rest}, ""),
        "loop": (302, {"Location": "/loop"}, ""),
        "endless": (200, HTML, itertools.repeat(b"x" * 1000)),
        "slow": (200, HTML, drip()),
        "short": (200, HTML | {"Content-Length": 50}, b"half"),
        "picture": (200, {"Content-Type": "image/png"}, b"\x89PNG"),
        "search": (200, {}, {"results": [{"title": "Tea", "url": "https://tea.invalid/", "content": rest}]}),
    }.get(path, (404, {}, ""))


@pytest.fixture
def server():
    with serving(site) as running:
        yield running


def tool(name, **settings):
    return make_tools([name], Tools(**{"allowed_domains": ["127.0.0.1"], "allow_private": True} | settings))[name]


def test_a_page_is_read_through_a_redirect(server):
    assert tool("read_page")(f"{server.url}/go?/page") == "Café on (/next)"
    assert tool("read_page", page_chars=4)(f"{server.url}/page") == "Café\n[Page 1 of 4]"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("endless", "more than 5,000 bytes"),
        ("slow", "more than 2 s"),
        ("loop", "five times"),
        ("short", "stated length"),
        ("picture", "image/png"),
        ("missing", "status 404"),
        ("go?file:///notes.txt", "has to look like"),
    ],
)
def test_a_bad_page_names_its_cause(server, path, cause):
    with pytest.raises(ToolError, match=cause):
        tool("read_page", max_bytes=5000, timeout=2)(f"{server.url}/{path}")


def test_a_redirect_may_not_leave_the_allowed_domains(server):
    with pytest.raises(ToolError, match="localhost is not among"):
        tool("read_page")(f"{server.url}/go?http://localhost:{server.server_port}/page")
    assert len(server.seen) == 1


def test_a_name_with_any_private_address_is_refused_before_connecting():
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 80)) for address in ("93.184.216.34", "127.0.0.1")]
    with (
        mock.patch("socket.getaddrinfo", return_value=found),
        mock.patch("socket.create_connection", side_effect=AssertionError("connected")),
        pytest.raises(ToolError, match="private address"),
    ):
        tool("read_page", allowed_domains=["*"], allow_private=False)("http://site.invalid/")


def test_a_query_stays_text_and_the_key_stays_with_its_server(server, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "only-a-test")
    found = tool("search", search_url=server.url + "/search?q={query}")("tea & cake#1")
    assert found == "Tea (https://tea.invalid/): q=tea%20%26%20cake%231"
    assert server.seen[0].headers["Authorization"] == "Bearer only-a-test"
    with serving(site) as other:
        tool("search", search_url=f"{server.url}/go?{other.url}/search?q={{query}}")("tea")
        assert other.seen[0].headers["Authorization"] is None


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_search_api_is_asked_again(server, status):
    search = tool("search", search_url=server.url + "/search?q={query}")
    server.answer = lambda request: (status, {"Retry-After": 0}, "") if len(server.seen) < 3 else site(request)
    assert search("tea") == "Tea (https://tea.invalid/): q=tea" and len(server.seen) == 3


@pytest.mark.parametrize(
    ("answer", "requests"),
    [((429, {"Retry-After": 0}, ""), 6), ((429, {"Retry-After": 3600}, ""), 1), ((200, {}, {"error": "Bad key"}), 1)],
)
def test_a_search_api_that_stays_down_is_not_taken_for_no_results(server, answer, requests):
    server.answer = lambda request: answer
    with pytest.raises(ToolError, match="The search API at"):
        tool("search", search_url=server.url + "/search?q={query}")("tea")
    assert len(server.seen) == requests


def test_a_link_does_not_lead_out_of_an_allowed_folder(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "secret.txt").write_text("Not this.")
    (tmp_path / "open" / "link.txt").symlink_to(tmp_path / "secret.txt")
    with pytest.raises(ToolError, match="no file"):
        tool("read_file", files=[str(tmp_path / "open")])("link.txt")


def test_a_tool_that_could_reach_nothing_is_refused_at_the_start():
    with pytest.raises(InputError, match="allowed_domains"):
        make_tools(["read_page"], Tools())
