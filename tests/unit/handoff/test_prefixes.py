"""Sharing prefixes on the control thread, with the time passed in: links, look-ups, deadlines and costs."""

import logging
from types import SimpleNamespace

import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, routers, wire
from nixl_connector.handoff.control import look_ups, prefix_peers
from nixl_connector.handoff.control.prefill_rate import PrefillRate
from nixl_connector.handoff.control.prefix_index import PrefixIndex
from nixl_connector.handoff.control.watchdog import PREFIX_STALL_S
from nixl_connector.handoff.links import Links
from nixl_connector.handoff.names import Media, Prompt
from nixl_connector.handoff.offers import Leads, Offer
from nixl_connector.handoff.ticket import Ticket
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.trust import Address
from tests.unit.handoff.controllers import FREE_DESCRIPTORS, PROMPT, Probe, info, lines_run

A, B = Address("127.0.0.1", 1), Address("127.0.0.1", 2)
DEADLINE_S = 0.05 + 128 * look_ups.TOKEN_ALLOWANCE_S


def agreeing_tokens(one, other, lookahead_tokens=0):
    ours, theirs = Links(one, lookahead_tokens), Links(other, lookahead_tokens)
    return 16 * sum(ours.at(end) == theirs.at(end) for end in range(16, ours.tokens + 1, 16))


def test_links_are_those_of_every_release():
    assert (
        Links(Prompt(range(40), ("salt",)), 0).between(0, 40).hex()
        == "06cd5f60747d57352d1ac926f4dcdc62c623e0837eecc7e316412dd8c4d35149"
    )


@pytest.mark.parametrize(
    ("other", "tokens"),
    [
        (Prompt(range(200)), 96),
        (Prompt([*range(47), 0, *range(48, 100)]), 32),
        (Prompt(range(100), ("salt",)), 0),
        (Prompt(range(100), media=(Media("image", 63, 30),)), 48),
        (Prompt(range(100), embeddings=memoryview(bytes(100))), 0),
    ],
    ids=["continued", "edited", "salted", "with an image", "embedded"],
)
def test_links_agree_as_far_as_the_kv_does(other, tokens):
    assert agreeing_tokens(Prompt(range(100)), other) == tokens


@pytest.mark.parametrize(("at", "tokens"), [(0, 0), (17, 0), (18, 16), (49, 32), (50, 48)])
def test_a_link_covers_what_a_drafter_reads_after_it(at, tokens):
    edited = Prompt([*range(at), -5, *range(at + 1, 100)])
    with_image = Prompt(range(100), media=(Media("image", at, 3),))
    assert [agreeing_tokens(Prompt(range(100)), other, 2) for other in (edited, with_image)] == [tokens] * 2


@pytest.mark.parametrize("lookahead_tokens", [0, 2])
@pytest.mark.parametrize("hashed_tokens", [0, 16, 608])
def test_links_go_on_into_the_output(hashed_tokens, lookahead_tokens):
    media = (Media("image", 612, 2),)
    links = Links(Prompt(range(615), media=media), lookahead_tokens)
    links.between(0, hashed_tokens)
    whole = Links(Prompt(range(700), media=media), lookahead_tokens)
    assert links.continued(range(615, 700)).between(0, 700) == whole.between(0, 700)
    assert links.between(0, 700) == whole.between(0, 608) and links.continued([615]) is links


@pytest.mark.parametrize("lookahead_tokens", [0, 2])
@pytest.mark.parametrize(
    "content",
    [{}, {"media": (Media("a", 2049, 9), Media("b", 4100, 9))}, {"embeddings": memoryview(bytes(14_000))}],
)
def test_a_link_is_the_same_however_it_is_reached(content, lookahead_tokens):
    def links():
        return Links(Prompt(range(7000), **content), lookahead_tokens)

    state, in_order = links()._states[0], []
    for link in range(links().tokens // 16):
        state.update(links()._content(link, link + 1))
        in_order.append(state.digest()[:16])
    for tokens in (16, 2048, 2064, 4096, 6992):
        assert links().at(tokens) == links().alone_at(tokens) == in_order[tokens // 16 - 1]
        assert links().between(tokens - 16, 10**6) == b"".join(in_order[tokens // 16 - 1 :])
    assert links().between(2040, 4100) == b"".join(in_order[127:256])


class Cache:
    """Full attention, and a second group that is cached only where the test says."""

    def __init__(self, sparse):
        self.stamps, self.links = {}, Links(Prompt(range(400)), 0)
        self.groups = {0: Group(Kind.FULL, 16), 1: sparse}
        self.index = PrefixIndex(self.groups, self.stamps.get)
        self.add(0, range(16, 400, 16))

    def add(self, group, ends, links=None):
        size = self.groups[group].block_tokens
        blocks = [1000 * group + end for end in range(ends[0], ends[-1] + 1, size)]
        new = {1000 * group + end: object() for end in ends}
        self.stamps |= new
        first, stamps = ends[0] // size - 1, list(map(new.get, blocks))
        self.index.add(commands.CachedBlocks(links or self.links, "w", group, first, blocks, stamps))

    def find(self, most=400, first_needed=None):
        return self.index.find(self.links.at, 0, most, first_needed)


def test_a_state_is_found_only_at_its_checkpoints():
    cache = Cache(Group(Kind.STATE, 48))
    cache.add(1, [96, 288])
    assert [cache.find(most).tokens for most in (400, 287, 95)] == [288, 96, 0]
    assert cache.index.tables(cache.find(200)) == {0: list(range(16, 97, 16)), 1: [1096]}
    assert cache.index.estimate(cache.links, 400) == 288
    for block in range(272, 400, 16):
        del cache.stamps[block]
    assert cache.find().tokens == cache.index.estimate(cache.links, 400) == 96


def test_a_window_must_reach_back_as_far_as_the_target_needs():
    cache = Cache(Group(Kind.WINDOW, 16, window_tokens=33))
    cache.add(1, [96, 112, 304])
    assert cache.find().tokens == 112
    assert cache.index.tables(cache.find())[1] == [0] * 5 + [1096, 1112]
    assert cache.find(first_needed=lambda end: {1: (end - 32) // 64 * 64}).tokens == 0


def test_our_own_long_prefix_is_not_walked():
    def lines(tokens):
        prompt, stamp = Prompt(list(range(tokens + 1000))), object()
        index = PrefixIndex({0: Group(Kind.FULL, 16)}, lambda block: stamp)
        blocks = list(range(tokens // 16))
        index.add(commands.CachedBlocks(Links(prompt, 0), "w", 0, 0, blocks, [stamp] * len(blocks)))
        found = []
        count = lines_run(lambda: found.append(index.estimate(Links(prompt, 0), tokens + 992)))
        assert found == [tokens]
        return count

    assert lines(100_000) < 100_000 // 16 // 2


def test_the_index_has_one_entry_for_each_block():
    cache = Cache(Group(Kind.STATE, 48))
    for salt in "abc":
        cache.add(0, range(16, 400, 16), Links(Prompt(range(400), (salt,)), 0))
    assert len(cache.index) == sum(map(len, cache.index._by_link.values())) == 24


def test_the_prefill_rate_leaves_out_small_steps_queueing_and_one_slow_step():
    rate = PrefillRate()
    rate.note_step(16, scheduled_at=0, now=1)
    assert rate.token_s == 0
    rate.note_step(1000, scheduled_at=1, now=61)
    rate.note_step(1000, scheduled_at=2, now=62)
    rate.note_step(2000, scheduled_at=61, now=64)
    assert rate.token_s == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("tokens", "gbps", "pays"), [(8192, 400, True), (512, 400, False), (131_072, 25, False)]
)
def test_the_cost_of_a_load_for_an_8b_model(tokens, gbps, pays):
    assert (Offer(A, tokens, 131_072 * 8 / (gbps * 1e9), token_s=25e-6).saved_s(0) > 0) == pays


class Asker(Probe):
    """Paired with the peers that are listed, which the test plays."""

    def __init__(self, peers=(A, B), **settings):
        self.sent = []
        super().__init__("b" * 12, share_prefixes=True, **settings)
        self.target = self.controller.as_target
        self.command(commands.SetPrefixPeers(frozenset(peers)))
        for address in self.target.prefix_peers.asked:
            self.welcome(address)

    def to_source(self, address, message):
        self.sent.append((address, wire.decode_from_target(wire.encode(message))))

    def hear(self, address, kind, *fields, **named):
        self.target.receive(
            address, kind(self.target.sources.at(address)[-1].session, *fields, **named), self.now
        )

    def welcome(self, address):
        self.hear(address, wire.Welcome, 2, info("a" * 12), FREE_DESCRIPTORS, 30, True, shares_prefixes=True)

    def take_sent(self, kind):
        taken = {address: message for address, message in self.sent if isinstance(message, kind)}
        self.sent.clear()
        return taken

    def look_up(self, tokens=128, request_id="r"):
        self.sent.clear()
        self.command(
            commands.LookUp(
                request_id, Links(Prompt(list(range(tokens + 1))), 0), tokens, None, Leads(), True
            )
        )
        return self.take_sent(wire.LookUp)

    def offers(self):
        return [found.offer and found.offer[:2] for found in self.take(commands.PrefixFound)]

    def start_load(self, worth_s=float("inf")):
        self.command(commands.OpenAsk(0, "r", Ticket(A), PROMPT, 128, None, False, Links(PROMPT, 0), worth_s))
        self.command(commands.LoadBlocks(0, None, 0, 128, [list(range(1, 9))]))

    def run_until(self, end):
        while self.now < end:
            self.tick(min(self.now + 0.1, end))


def test_the_longest_offer_wins_unless_its_link_is_too_slow():
    for token_wire_s, winner in ((1e-6, (B, 1024)), (1e-3, (A, 512))):
        asker = Asker()
        asked = asker.look_up(2048)
        asker.hear(A, wire.Found, asked[A].number, 512, token_wire_s=1e-6, token_s=1e-3)
        assert asker.offers() == []
        asker.hear(B, wire.Found, asked[B].number, 1024, token_wire_s=token_wire_s, token_s=1e-3)
        assert asker.offers() == [winner]


def is_paired_again(asker, tokens=1024, token_wire_s=1e-3):
    """After an offer from A."""
    number = asker.look_up(2048)[A].number
    asker.hear(A, wire.Found, number, tokens, token_wire_s=token_wire_s, token_s=1e-4)
    asker.tick(asker.now + 1)
    return A in asker.take_sent(wire.Hello)


def test_a_link_that_loses_offers_is_measured_again_ever_more_seldom():
    asker, times = Asker([A]), []
    while asker.now < 40:
        if is_paired_again(asker):
            times.append(asker.now)
            assert asker.look_up() == {}  # No request waits for the pairing.
            asker.welcome(A)
    assert times == [1, 6, 16, 36]


def test_a_link_is_not_measured_again_for_nothing_or_under_a_load():
    assert not is_paired_again(Asker([A]), token_wire_s=1e-6)
    assert not is_paired_again(Asker([A]), tokens=128, token_wire_s=1e-6)  # Too short for any link.
    assert not is_paired_again(Asker([A], always_load_prefixes=True))
    (loading := Asker([A])).start_load()
    assert not is_paired_again(loading)


def test_a_peer_that_has_never_prefilled_can_make_the_best_offer():
    asker = Asker()
    asked = asker.look_up(2048)
    asker.hear(B, wire.Found, asked[B].number, 1024, token_wire_s=1e-6)
    asker.hear(A, wire.Found, asked[A].number, 512, token_wire_s=1e-6, token_s=1e-3)
    assert asker.take(commands.PrefixFound)[0].offer == Offer(B, 1024, 1e-6, 1e-3)


def test_an_offer_of_the_whole_prompt_waits_for_no_other():
    asker = Asker()
    asker.hear(A, wire.Found, asker.look_up()[A].number, 10**9)
    assert asker.offers() == [(A, 128)]


def test_a_miss_costs_the_same_for_a_prompt_of_any_length():
    def lines(tokens):
        asker = Asker()
        return lines_run(
            lambda: [asker.hear(at, wire.Found, one.number, 0) for at, one in asker.look_up(tokens).items()]
        )

    lines(look_ups.FIRST_TOKENS * 2)
    assert lines(look_ups.FIRST_TOKENS * 2) == lines(look_ups.FIRST_TOKENS * 32)


def test_nobody_is_asked_about_a_prompt_that_is_quicker_to_compute():
    asker = Asker()
    asker.controller.context.prefill_rate.token_s = 25e-6
    assert (asker.look_up(512), asker.offers()) == ({}, [None])
    assert set(asker.look_up(1024)) == {A, B}


def test_a_silent_peer_costs_one_deadline_until_it_answers_in_time():
    asker = Asker()
    late = asker.look_up()
    asker.hear(A, wire.Found, late[A].number, 64)
    assert asker.target.look_ups.due_at == DEADLINE_S
    asker.tick(DEADLINE_S)
    assert asker.offers() == [(A, 64)]
    asker.hear(B, wire.Found, late[B].number, 128)
    probes = 0
    for second in range(1, 21):
        asker.run_until(second)
        probes += sum(isinstance(message, wire.LookUp) for _, message in asker.sent)
        asked = asker.look_up()
        asker.hear(A, wire.Found, asked.pop(A).number, 0)
        assert (asked, asker.offers()) == ({}, [None])
    assert 5 < probes < 12
    while not (probe := asker.take_sent(wire.LookUp)):
        asker.tick(asker.now + 0.1)
    asker.hear(B, wire.Found, probe[B].number, 0)
    assert set(asker.look_up()) == {A, B}


def test_a_dead_peer_costs_nothing_and_is_asked_again_after_its_restart():
    asker = Asker([A])
    asker.look_up()
    asker.target.lost(A, "it closed the connection", 0)
    assert asker.offers() == [None]
    assert (asker.look_up(), asker.offers(), asker.target.sources.current(A)) == ({}, [None], None)
    asker.tick(1)
    assert set(asker.take_sent(wire.Hello)) == {A}
    asker.welcome(A)
    assert set(asker.look_up()) == {A}


def test_a_peer_that_stops_after_its_offer_is_given_up():
    asker = Asker()
    asker.start_load()
    asker.run_until(PREFIX_STALL_S - 0.1)
    assert not asker.take(commands.AskEnded)
    asker.run_until(PREFIX_STALL_S)
    assert [ended.reason for ended in asker.take(commands.AskEnded)] == [Reason.TIMEOUT]
    assert set(asker.look_up()) == {B} and asker.target.sources.current(A).stalled_at is None


def test_a_peer_with_a_stuck_worker_is_not_asked_while_it_owes_a_write():
    asker = Asker([A])
    asker.start_load()
    asker.hear(A, wire.Status, 0, 7, wire.Stage.ADMITTED, 128, 128)
    asker.run_until(PREFIX_STALL_S + 10)
    assert asker.take(commands.AskEnded)[0].quarantined and not asker.take_sent(wire.LookUp)
    asker.report(orders.ShareLoaded(asker.target.sources.current(A).session, 0, 0))
    asker.tick(asker.now + 0.1)
    assert set(asker.take_sent(wire.LookUp)) == {A}


def test_a_load_that_crawls_is_given_up_once_computing_would_have_been_done():
    asker = Asker([A])
    asker.start_load(worth_s=3)
    asker.hear(A, wire.Status, 0, 7, wire.Stage.ADMITTED, 128, 128)
    while not asker.take(commands.AskEnded):
        asker.report(
            orders.LoadsUnderWay(asker.target.sources.current(A).session, (0,), orders.Awaited.SOURCE)
        )
        asker.tick(asker.now + 0.5)
    assert asker.now == 3 + PREFIX_STALL_S


def test_only_so_many_peers_are_asked(caplog):
    asker = Asker([Address("127.0.0.1", port) for port in range(1, 41)])
    assert len(asker.look_up()) == prefix_peers.MAX_ASKED
    assert "prefix_peers has 40 engines, of which only 32 are asked" in caplog.text


def test_the_set_follows_the_resolver():
    asker = Asker([A])
    asker.command(commands.SetPrefixPeers(frozenset([B])))
    asker.welcome(B)
    assert set(asker.look_up()) == {B}


def test_a_peer_that_refuses_is_called_seldom_and_warned_of_once(caplog):
    asker, calls = Asker([]), 0
    asker.command(commands.SetPrefixPeers(frozenset([A])))
    while asker.now < 100:
        if asker.take_sent(wire.Hello):
            asker.hear(A, wire.Refusal, Reason.TRANSPORT, "no route")
            calls += 1
        asker.tick(asker.now + 0.5)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert calls == 4 and len(warnings) == 1 and "127.0.0.1:1" in warnings[0] and "no route" in warnings[0]


def fetch(endpoint, kind="kv.fetch", version="1.0"):
    return SimpleNamespace(
        action_type=kind, action_version=version, payload={"source_control_endpoint": endpoint}
    )


@pytest.mark.parametrize(
    ("source", "actions", "hints"),
    [
        ({"remote_host": "10.0.0.7", "remote_port": 7777.0}, [], [("10.0.0.7", 7777)]),
        ({"remote_host": "FD00::7", "remote_port": "7770"}, [], [("fd00::7", 7770)]),
        ({"remote_host": "[fd00::7]", "remote_port": 1}, [fetch("a:2")], [("fd00::7", 1), ("a", 2)]),
        (None, [fetch("tcp://[fd00::7]:5600"), fetch("a.svc:1")], [("fd00::7", 5600), ("a.svc", 1)]),
        (None, [fetch("a:1")] * 9, [("a", 1)] * routers.MAX_HINTS),
        (None, [fetch("a:1", version="2.0"), fetch("a:1", kind="kv.evict"), fetch(None), fetch("a")], []),
        ({"remote_host": "a;b", "remote_port": 1}, [fetch("ipc:///tmp/x"), fetch("a:70000")], []),
        ({"remote_host": ["a"], "remote_port": 1}, [], []),
        ({"remote_host": "a", "remote_port": {}}, [], []),
    ],
)
def test_hints_are_read_as_routers_write_them(source, actions, hints):
    assert list(routers.prefix_hints({"remote_kv_source": source}, actions)) == hints
