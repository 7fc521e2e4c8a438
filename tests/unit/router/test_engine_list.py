"""Engines that are added, drained and removed while the router runs."""

import socket

import pytest

from nixl_connector.cli import main
from nixl_connector.tools import engine_list
from nixl_connector.tools.host import free_port
from tests.unit.router.mocks import TEXT, eventually


def write(file, *engines, text=""):
    lines = [f"{'prefill' if engine.name[0] == 'p' else 'decode'} {engine.url}\n" for engine in engines]
    file.with_suffix(".new").write_text("".join(lines) + text)
    file.with_suffix(".new").replace(file)


@pytest.fixture
def file(routed, tmp_path):
    """It lists one prefill engine, and the first of two decode engines."""
    file = tmp_path / "engines"
    listed = []

    def prepare(engine):
        listed.append(engine)
        write(file, *listed[:2])

    routed.start("--engines-file", file, decode=2, prepare=prepare)
    return file


def test_an_engine_that_leaves_the_file_finishes_its_streams_and_gets_no_more(routed, file):
    old, new = routed.ds
    old.gates.add("second token")
    chunks = routed.chat(stream=True)
    write(file, routed.p, new)
    eventually(lambda: (routed.state_of(old), routed.state_of(new)) == ("draining", "up"))
    assert routed.http("/health")[1]["decode"] == {"healthy": 1, "total": 1}
    assert routed.metric("engine_requests_in_flight", url=old.url) == 1
    routed.chat(), routed.chat()
    old.gates.clear()
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == TEXT
    eventually(lambda: routed.state_of(old) is None)
    assert (len(old.seen), len(new.seen)) == (1, 2)


def test_a_drain_can_be_called_off(routed, file):
    routed.d.gates.add("second token")
    with routed.chat(stream=True):
        write(file, routed.p, routed.ds[1])
        eventually(lambda: routed.state_of(routed.d) == "draining")
        write(file, routed.p, routed.d)
        eventually(lambda: routed.state_of(routed.d) == "up")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no decode engine"),
        ("decode 8200\ndecod 8201", "line 2: 'decod 8201' is not `prefill URL` or `decode URL`"),
        ("decode 8200\nprefill localhost:8200", "both --prefill and --decode"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_changes_nothing_and_is_reported_once(routed, file, caplog, text, message):
    file.unlink() if text is None else write(file, text=text)
    routed.wait_for("engine_list_stale", 1)
    assert routed.ask("chat", False) == TEXT
    write(file, *routed.engines)
    routed.wait_for("engine_list_stale", 0)
    assert caplog.text.count(message) == 1


def test_a_bad_file_stops_the_start(tmp_path, capsys):
    (tmp_path / "engines").write_text("decode http:/d1:8200")
    assert main(["route", "--engines-file", str(tmp_path / "engines")]) == 1
    assert "line 1: 'http:/d1:8200' is not an engine's address" in capsys.readouterr().err
    assert main(["route", "--decode", "8200"]) == 1
    assert "give --prefill URL" in capsys.readouterr().err


def test_a_file_as_people_type_it():
    text = "# Rack 1\r\n\r\n  Prefill: p1:8100, p2:8100 # New\r\n--decode\t8200-8201 dns+d:8000/v1\r\n"
    assert engine_list.parse_file(text) == {
        "prefill": ["http://p1:8100", "http://p2:8100"],
        "decode": ["http://127.0.0.1:8200", "http://127.0.0.1:8201", "dns+http://d:8000"],
    }


@pytest.fixture
def dns(monkeypatch):
    """A stand-in for the resolver: the addresses of each `.test` name, or the error that it gives."""
    names, real = {}, socket.getaddrinfo

    def getaddrinfo(host, *args, **options):
        if not str(host).endswith(".test"):
            return real(host, *args, **options)
        if isinstance(found := names.get(host, socket.EAI_NONAME), int):
            raise socket.gaierror(found, "Temporary failure")
        return [entry for ip in found for entry in real(ip, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


def test_each_address_of_a_name_is_an_engine_for_as_long_as_it_is_listed(routed, dns):
    def urls():
        return [engine.url for engine in routed.router.fleet.decode.engines]

    def prepare(engine):
        engine.host, engine.port = f"127.0.0.{2 + routed.engines.index(engine)}", port
        engine.url = f"http://{engine.host}:{port}"

    port = free_port()
    routed.start(f"--prefill=dns+p.test:{port}", f"--decode=dns+d.test:{port}", decode=2, prepare=prepare)
    assert routed.http("/health")[0] == routed.http("/v1/completions", {})[0] == 503

    dns.update({"p.test": ["127.0.0.2"], "d.test": ["127.0.0.3", "::1", "127.0.0.4"]})
    eventually(lambda: [routed.state_of(engine) for engine in routed.engines] == ["up"] * 3)
    routed.chat(), routed.chat()
    assert urls() == [engine.url for engine in routed.ds]
    assert [len(engine.seen) for engine in routed.ds] == [1, 1]

    dns["d.test"] = socket.EAI_AGAIN
    routed.wait_for("engine_list_stale", 1)
    assert len(urls()) == 2
    dns["d.test"] = ["127.0.0.4"]
    eventually(lambda: urls() == [routed.ds[1].url])
    del dns["d.test"]
    eventually(lambda: urls() == [])


def test_a_name_cannot_stand_for_engines_behind_tls(capsys):
    with pytest.raises(SystemExit):
        main(["route", "--prefill", "dns+https://p:8100", "--decode", "8200"])
    assert "cannot use TLS" in capsys.readouterr().err
