"""`doctor --prefill --decode`, against stand-ins for engines' HTTP API that each have one fault."""

import json
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nixl_connector.cli import main
from nixl_connector.handoff.ticket import Ticket, write_ticket
from nixl_connector.tools.channel import Channel
from nixl_connector.tools.doctor.fleet import api, checks, hand_off
from nixl_connector.tools.host import free_port
from nixl_connector.trust import Address, Trust

OTHERS_TOKENS = 1000


@dataclass
class StandIn:
    names: tuple = ("m",)
    root: str = "/models/m"
    length: int = 4096
    template: object = lambda chat: json.dumps([chat["messages"], chat.get("tools")])
    has_tokenize: bool = True
    series: tuple = ("tokens", "ours", "peers")
    ranks: int = 1
    key: str = ""
    gives_ticket: bool = True
    keeps_conversations: bool = False
    misses: list = field(default_factory=list)  # The reason for each decode leg in turn, or None.
    misses_fail: bool = False
    hangs: bool = False
    others: tuple = ()  # What other requests add to the counters during each decode leg.
    counts: Counter = field(default_factory=Counter)
    holds: set = field(default_factory=set)
    calls: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    def answer(self, path, body, authorization):
        self.calls.append(path)
        if path.startswith("/v1") and self.key and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if path == "/metrics":
            return 200, self.metrics()
        if path == "/v1/models":
            return 200, {
                "data": [{"id": n, "root": self.root, "max_model_len": self.length} for n in self.names]
            }
        if path == "/tokenize" and not self.has_tokenize:
            return 404, {}
        if body.get("model", self.names[0]) not in self.names:
            self.holds.discard(body["kv_transfer_params"]["remote_request_id"])
            return 404, {"error": {"message": "No such model."}}
        if (text := body.get("prompt") or self.template(body)) is None:
            return 400, {"error": {"message": "It has no template."}}
        tokens = list(text.encode())
        return (200, {"tokens": tokens}) if path == "/tokenize" else self.generate(body, tokens)

    def generate(self, body, tokens):
        self.prompts.append((body["cache_salt"], tuple(tokens)))
        if self.hangs:
            self.ended.wait()
        answer = {"usage": {"prompt_tokens": len(tokens)}, "prompt_token_ids": tokens}
        if (ticket := body["kv_transfer_params"])["do_remote_decode"]:
            return 200, answer | {"kv_transfer_params": self.hold() if self.gives_ticket else None}
        self.counts.update(dict.fromkeys(self.others, OTHERS_TOKENS))
        if reason := self.misses.pop(0) if self.misses else None:
            self.counts[reason] += 1
            if self.misses_fail:
                return 500, {"error": {"message": "Internal server error"}}
            self.counts["computed"] += len(tokens)
        else:
            self.counts.update({"loaded": len(tokens) - 1, "computed": 1, ticket["remote_port"]: 1})
            self.fleet[ticket["remote_port"]].holds.remove(ticket["remote_request_id"])
        return 200, answer | {"kv_transfer_params": self.hold() if self.keeps_conversations else None}

    def hold(self):
        ticket = Ticket(Address("127.0.0.1", self.port), hold=str(len(self.calls)) + self.prompts[-1][0])
        params = write_ticket(ticket, for_decode=True, engine_id="e", tp_size=1)
        self.holds.add(params["remote_request_id"])
        return params

    def metrics(self):
        counts, reasons = self.counts, ("unknown", "wrong_role", "incompatible", "untrusted", "unreachable")
        peers = {"other": 0} | {f"127.0.0.1:{port}": counts[port] for port in self.fleet if counts[port]}
        lines = {
            "tokens": [
                f'vllm:prompt_tokens_by_source_total{{source="local_compute"}} {counts["computed"]}',
                f'vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}} {counts["loaded"]}',
            ],
            "ours": [
                f'vllm:nixl_fallbacks_total{{engine="{rank}",reason="{why}"}} {0 if rank else counts[why]}'
                for rank in range(self.ranks)
                for why in reasons
            ],
            "peers": [
                f'vllm:nixl_peer_loads_total{{peer="{p}",result="loaded"}} {n}' for p, n in peers.items()
            ],
            "built-in": ['vllm:nixl_xfer_time_seconds_count{engine="0"} 0'],
        }
        return "".join(f"{line}\n" for name in self.series for line in lines[name])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, answer = self.server.engine.answer(self.path, body, self.headers.get("Authorization"))
        self.send_response(status)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def engine(monkeypatch):
    def start(**faults):
        made, server = StandIn(**faults), stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.engine, server.handle_error = made, lambda *_: None
        made.port, made.fleet, made.ended = server.server_port, fleet, ended
        made.url, fleet[made.port] = f"http://127.0.0.1:{made.port}", made
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return made

    fleet, ended = {}, threading.Event()
    monkeypatch.setattr(hand_off, "SETTLE_S", 0)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with ExitStack() as stack:
        yield start
        ended.set()
    assert [made.holds for made in fleet.values() if made.holds] == []


@pytest.fixture
def doctor(capsys):
    """Returns the lines that are not ok. `doctor.all` has every finding."""

    def run(prefill, decode):
        urls = ([getattr(one, "url", one) for one in side] for side in (prefill, decode))
        status = main(["doctor", "--json", "--prefill", *next(urls), "--decode", *next(urls)])
        report = json.loads(capsys.readouterr().out)
        run.all = report["findings"]
        assert report["healthy"] == (status == 0) == all(one["status"] != "fail" for one in run.all)
        run.pairs = [
            (one["data"]["prefill"], one["data"]["decode"]) for one in run.all if "tokens" in one["data"]
        ]
        return ["{status} {check}: {message} {remedy}".format(**f) for f in run.all if f["status"] != "ok"]

    return run


def test_every_pair_of_a_good_fleet_gets_a_prompt_of_its_own(engine, doctor):
    prefill, decode = [engine(), engine()], [engine(), engine(keeps_conversations=True), engine()]
    assert doctor(prefill, decode) == []
    assert sorted(doctor.pairs) == sorted((p.url, d.url) for p in prefill for d in decode)
    assert all(one["data"]["loaded_tokens"] == one["data"]["tokens"] - 1 for one in doctor.all[-6:])
    salts, prompts = zip(*(prompt for p in prefill for prompt in p.prompts), strict=True)
    assert len(set(salts)) == len(set(prompts)) == 6
    assert set(prefill[0].calls) == {"/v1/models", "/metrics", "/tokenize", "/v1/chat/completions"}


def without_tools(chat):
    return json.dumps([chat["messages"], None])


@pytest.mark.parametrize(
    ("faults", "expected", "is_tried"),
    [
        ({"names": ("n",)}, ["fail names", "'n' on decode URL", "--served-model-name"], False),
        ({"names": ("m", "n")}, ["warn names", "'m', 'n' on decode URL"], True),
        ({"length": 2048}, ["warn length", "2048 on decode URL", "--max-model-len"], True),
        ({"template": str}, ["fail template", "a user's message", "on decode URL", "--chat-template"], False),
        ({"template": lambda chat: None}, ["fail template", "refused on decode URL"], False),
        ({"template": without_tools}, ["fail template", "a chat with tools"], True),
        ({"has_tokenize": False}, ["note template", "no /tokenize on decode URL"], True),
        ({"ranks": 4}, ["note engine", "4 data-parallel ranks"], True),
        ({"series": ("tokens", "built-in")}, ["fail engine", "URL runs vLLM's built-in connector"], False),
        ({"series": ("tokens",)}, ["fail engine", "URL shows no sign", "--kv-transfer-config"], False),
        ({"series": ()}, ["fail engine", "URL has none", "--disable-log-stats"], False),
        ({"key": "k"}, ["fail engine", "URL/v1/models answered 401", "VLLM_API_KEY"], False),
        ({"misses": ["wrong_role"]}, ["fail role", "to URL: no KV moved", "is a kv_producer"], True),
        ({"misses": ["wrong_role"], "misses_fail": True}, ["fail role", "answered 500"], True),
        ({"misses": ["untrusted"]}, ["fail hand-off", "`untrusted`.", "NIXL_CONNECTOR_SECRET"], True),
        ({"misses": ["unreachable"]}, ["Between hosts or containers, set VLLM_NIXL_SIDE_CHANNEL_HOST"], True),
        ({"misses": ["incompatible"], "root": "/tuned"}, ["'/models/m' and '/tuned'"], True),
    ],
)
def test_a_faulty_decode_engine_is_named_and_hides_no_other(engine, doctor, faults, expected, is_tried):
    p, good, bad = engine(), engine(), engine(**faults)
    first, *rest = doctor([p], [good, bad])
    assert [text for text in expected if text.replace("URL", bad.url) not in first] == []
    assert bool(bad.prompts) == is_tried and (p.url, good.url) in doctor.pairs
    assert [line.partition(" pairs")[0] for line in rest] == ([] if is_tried else ["note hand-off: 1 of 2"])


def test_the_hand_off_finds_another_template_without_tokenize(engine, doctor):
    _, line = doctor([engine()], [engine(has_tokenize=False, template=str, misses=["unknown"])])
    assert line.startswith("fail template") and "--chat-template" in line


def test_engines_without_a_template_hand_off_a_completion(engine, doctor):
    p, d = (engine(template=lambda chat: None) for _ in range(2))
    (line,) = doctor([p], [d])
    assert line.startswith("note template") and "/v1/completions" in d.calls and doctor.pairs


def test_a_prefill_engine_without_a_ticket(engine, doctor):
    (line,) = doctor([engine(gives_ticket=False)], [d := engine()])
    assert "gave no ticket" in line and not d.prompts


def test_counters_of_several_engines_behind_one_url_prove_nothing(engine, doctor):
    d = engine(misses=["untrusted"])
    pages = iter([d.metrics(), engine(counts=Counter(computed=9999)).metrics()])
    other = engine(counts=Counter(loaded=9999)).metrics()
    d.metrics = lambda: next(pages, other)
    (line,) = doctor([engine()], [d])
    assert line.startswith("fail hand-off") and "several share its URL" in line


def test_an_engine_on_both_sides(engine, doctor):
    both = engine()
    assert doctor([both], [both])[0].startswith("fail role") and not both.prompts


FIRST_RELEASE = ("tokens", "ours")
ALL_KINDS = ("loaded", "computed", "unknown")


@pytest.mark.parametrize(
    ("faults", "verdict", "legs"),
    [
        ({"others": ("loaded", "unknown"), "series": FIRST_RELEASE}, "ok", 1),
        ({"others": ("loaded", "computed"), "series": FIRST_RELEASE}, "ok", 1),
        ({"others": ("computed",), "series": FIRST_RELEASE, "misses": ["untrusted"]}, "fail", 1),
        ({"others": ALL_KINDS}, "ok", 1),
        ({"others": ALL_KINDS, "misses": ["untrusted"]}, "fail", 1),
        ({"others": ALL_KINDS, "series": FIRST_RELEASE}, "warn", 3),
        ({"others": ("loaded",), "series": FIRST_RELEASE, "misses": ["untrusted"] * 3}, "warn", 3),
    ],
)
def test_other_traffic_does_not_mislead(engine, doctor, faults, verdict, legs):
    doctor([engine()], [d := engine(**faults)])
    last = doctor.all[-1]
    assert (last["status"], len(d.prompts)) == (verdict, legs)
    assert ("cannot tell" if verdict == "warn" else "mid other traffic") in last["message"] + last["remedy"]


def test_urls_are_taken_as_the_router_takes_them(engine, doctor):
    p, d = engine(), engine()
    assert doctor([f"{p.port},{p.url}/v1"], [f"dns+localhost:{d.port}"]) == []
    assert doctor.pairs == [(p.url, d.url)]


def test_the_key_is_sent(engine, doctor, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", " the key\n")
    assert doctor([engine(key="the key")], [engine(key="the key")]) == [] and doctor.pairs


def test_a_stuck_engine_is_waited_for_once(engine, doctor, monkeypatch):
    monkeypatch.setattr(hand_off, "LEG_S", 0.1)
    monkeypatch.setattr(checks, "MAX_AT_ONCE", 1)
    first, second = doctor([p := engine(hangs=True, gives_ticket=False)], [engine(), engine()])
    assert f"{p.url}/v1/chat/completions did not answer within 0.1 s" in first and "not tried" in second


def test_a_decode_engine_that_dies_leaves_no_hold(engine, doctor):
    p, d = engine(), engine()
    d.generate = None  # Its handler raises, which closes the connection.
    (line,) = doctor([p], [d])
    assert f"{d.url}/v1/chat/completions gave no HTTP answer" in line and p.prompts and not p.holds


def test_a_side_channel_in_place_of_a_url(engine, doctor):
    with Channel(Trust()) as channel:
        line, _ = doctor([str(channel.address)], [engine()])
    assert "another protocol than HTTP" in line and "not its side channel" in line


def test_what_is_no_engine(doctor, monkeypatch):
    monkeypatch.setattr(api, "ANSWER_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        closed, quiet, _ = doctor([str(free_port())], [str(silent.getsockname()[1])])
    assert closed.startswith("fail engine: prefill") and "did not answer within 0.5 s" in quiet


@pytest.mark.parametrize(
    ("limit", "names", "expected"), [(2**20, (), "as vLLM does"), (10, ("m",), "with over")]
)
def test_an_answer_that_cannot_be_used(engine, doctor, monkeypatch, limit, names, expected):
    monkeypatch.setattr(api, "MAX_ANSWER_BYTES", limit)
    assert expected in doctor([engine(names=names)], [engine()])[0]


@pytest.mark.parametrize("sizes", [(2, 4), (4, 2), (4, 4)])
def test_beyond_the_limit_on_pairs_every_engine_is_still_tried(engine, doctor, monkeypatch, sizes):
    monkeypatch.setattr(checks, "MAX_PAIRS", 4)
    prefill, decode = ([engine() for _ in range(size)] for size in sizes)
    (line,) = doctor(prefill, decode)
    assert f"Only 4 of {sizes[0] * sizes[1]} pairs" in line and len(doctor.pairs) == 4
    assert all(one.prompts for one in prefill + decode)


def test_no_pair_is_begun_after_the_deadline(engine, doctor, monkeypatch):
    monkeypatch.setattr(checks, "PAIRS_S", -1)
    (line,) = doctor([p := engine()], [engine()])
    assert line.startswith("fail hand-off") and not p.prompts


@pytest.mark.parametrize(
    ("words", "key", "message"),
    [
        ("--prefill 8100", "", "give both"),
        ("--prefill 8100 --decode 8200 --peer 5600", "", "Run them apart"),
        ("--prefill 8000-8255 8300 --decode 8400", "", "at most 256"),
        ("--prefill 8100 --decode 8200", "a\r\nb", "control character"),
    ],
)
def test_what_is_refused_before_any_call(capsys, monkeypatch, words, key, message):
    monkeypatch.setenv("VLLM_API_KEY", key)
    monkeypatch.setattr(checks, "examine", None)
    assert main(["doctor", *words.split()]) == 1 and message in capsys.readouterr().err


@pytest.mark.slow
def test_it_needs_neither_nixl_nor_torch_nor_vllm(engine):
    script = (
        "import sys; sys.modules.update(nixl=None, torch=None, vllm=None); import nixl_connector.__main__"
    )
    script += "; sys.exit(nixl_connector.__main__.main())"
    words = ["doctor", "--prefill", engine().url, "--decode", engine().url]
    run = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0 and "hand-off" in run.stdout, run.stderr
