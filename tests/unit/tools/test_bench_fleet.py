"""The fleet section without engines: its trace, options, checks and tables."""

import argparse
import json
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from nixl_connector.cli import main
from nixl_connector.errors import CommandError
from nixl_connector.tools.bench import command
from nixl_connector.tools.bench.fleet import checks, measure, plan, trace
from nixl_connector.tools.bench.fleet.deployment import counts_between
from nixl_connector.tools.bench.fleet.records import Counts, Fleet, Misses, Replay
from nixl_connector.tools.bench.results import Results
from nixl_connector.tools.rpc import RemoteError

OFF = Replay("route", False, 3000, 1000, Counts(1490, 10, 2000, 0, {}), [n / 100 for n in range(1, 11)])
ON = Replay("route", True, 3000, 1000, Counts(1090, 10, 2000, 400, {"slower": 90}), [0.01] * 9 + [0.11])


def request(*ids):
    return trace.Request(512 * len(ids), ids)


def conversations():
    """After one system prompt, every tenth has five turns. Their turns are interleaved."""
    return [
        request(0, *range(100 * number, 100 * number + turn + 1))
        for turn in range(5)
        for number in range(1, 201)
        if turn == 0 or number % 10 == 0
    ]


def test_a_selection_has_whole_conversations_in_order_and_the_traces_reuse():
    whole = conversations()
    chosen = trace.select(whole, 56)
    assert len(chosen) == 56
    assert chosen == [one for one in whole if one in chosen] == trace.select(whole, 56)
    turns = Counter(one.hash_ids[1] // 100 for one in chosen)
    assert all(count == (5 if number % 10 == 0 else 1) for number, count in turns.items())
    assert min(turns) < 50 and max(turns) > 150
    assert trace.reuse(chosen) == pytest.approx(trace.reuse(whole), abs=0.02)
    assert trace.select(whole, 10_000) == whole


def test_prompts_share_what_their_ids_share_under_one_salt():
    short = trace.prompt(trace.Request(512 + 100, (7, 8)), 32, 1024, "a")
    long, forked = (trace.prompt(request(7, second, 9), 32, 1024, "a") for second in (8, 5))
    assert (len(short), len(long)) == (32 + 7, 96)
    assert long[:39] == short
    assert long[:32] == forked[:32] and long[32:48] != forked[32:48]
    assert long[:16] != trace.prompt(request(7, 8, 9), 32, 1024, "b")[:16]


@pytest.mark.parametrize(
    ("second", "computed"),
    [
        ([1, 2, 3, 4, 9], 1),
        ([1, 2, 3, 9, 9], 3),  # Only whole blocks are reused.
        ([1, 2, 3, 4], 2),  # The block of the last token is computed again.
        ([1, 2, 3, 4, 5, 6, 7], 3),  # The first prompt did not fill its third block.
        ([3, 4, 1, 2, 9], 5),  # The same blocks after another prefix are other blocks.
    ],
)
def test_the_fewest_tokens(second, computed):
    assert trace.fewest_tokens([[1, 2, 3, 4, 5], second], block_tokens=2) == 5 + computed


@pytest.fixture
def trace_file(tmp_path, monkeypatch):
    monkeypatch.setattr(plan.psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * 2**30))
    lines = [
        json.dumps({"timestamp": 0, "input_length": one.input_length, "hash_ids": one.hash_ids})
        for one in conversations()
    ]
    (path := tmp_path / "trace.jsonl").write_text("\r\n".join([*lines, "", ""]))
    return path


def plan_of(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.make_plan(parser.parse_args(map(str, words)))


def test_all_has_the_fleet_only_with_a_trace(trace_file):
    assert "fleet" not in plan_of("--all").sections
    with_trace = plan_of("--all", "--trace", trace_file, "--requests", 30, "--concurrency", 4)
    assert "fleet" in with_trace.sections
    assert (len(with_trace.fleet.requests), with_trace.fleet.clients) == (30, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sections fleet", "needs --trace FILE"),
        ("--trace {}", "--trace is for the fleet section"),
        ("--all --id-tokens 64", "--id-tokens is for the fleet section"),
        ("--sections fleet --trace {}.gone", "No such file or directory. Check --trace"),
        ("--sections fleet --trace {} --peer 127.0.0.1:7600", "without --peer"),
    ],
)
def test_options_that_do_not_fit_are_refused(trace_file, words, message):
    with pytest.raises(CommandError, match=message):
        plan_of(*(word.format(trace_file) for word in words.split()))


def lines_of(*hash_ids):
    return "\n".join(
        json.dumps({"input_length": 512 * len(ids), "hash_ids": ids}) for ids in hash_ids
    ).encode()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"\n", "it has no requests"),
        (b"\x1f\x8b\x08", "line 1: JSON is malformed"),
        (lines_of([1]) + b'\n{"input_length": 5}', "line 2: .*missing required field `hash_ids`"),
        (lines_of(["a"]), "line 1: Expected `int`"),
        (b'{"input_length": 513, "hash_ids": [1]}', "line 1: input_length is more than 512 tokens"),
        (lines_of([1] * 2049), "line 1: .*2048"),
        (lines_of(*[[1, 2]] * 201), "Raise --requests"),
        (lines_of(*[[n] * 2048 for n in range(33)]), "the limit is 33,554,432. Lower --requests"),
        (lines_of([1] * 1024), "GiB are free. Lower --requests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trace_that_cannot_be_replayed_is_refused(trace_file, text, message):
    trace_file.write_bytes(text)
    with pytest.raises(CommandError, match=message):
        plan_of("--sections", "fleet", "--trace", trace_file, "--id-tokens", 512)


def test_an_oversized_trace_is_refused(trace_file):
    with trace_file.open("ab") as file:
        file.truncate(plan.MAX_TRACE_BYTES + 1)
    with pytest.raises(CommandError, match="larger than 64 MiB"):
        plan_of("--sections", "fleet", "--trace", trace_file)


def test_counts_are_what_rose_on_each_side():
    def page(count):
        return (
            f'vllm:prompt_tokens_by_source_total{{engine="0",source="local_compute"}} {count}\n'
            f'vllm:prompt_tokens_by_source_total{{engine="0",source="external_kv_transfer"}} {2 * count}\n'
            f'vllm:nixl_prefix_loaded_tokens_total{{engine="0"}} {3 * count}\n'
            f'vllm:nixl_prefix_declined_tokens_total{{engine="0",reason="slower"}} {4 * count}\n'
            'vllm:nixl_prefix_declined_tokens_total{engine="0",reason="other"} 0\n'
        )

    found = counts_between([page(5), "", page(5)], [page(105), page(10), page(6)])
    assert found == Counts(110, 1, 2, 333, {"slower": 444})


def test_the_fleets_take_turns_and_each_goes_first_as_often(monkeypatch):
    sent = []
    monkeypatch.setattr(measure, "complete", lambda fleet, prompt: sent.append(fleet + prompt) or sent[-1])
    timed = measure._in_turns(["a", "b"], list("12345"), turn_requests=2)
    assert " ".join(sent) == "a1 a2 b1 b2 b3 b4 a3 a4 a5 b5"
    assert [answer for _, answer in timed[1]] == ["b1", "b2", "b3", "b4", "b5"]


def test_a_replay_in_which_nothing_moved_fails():
    checks.check_shared(ON, OFF)
    unshared = replace(ON, tokens=replace(ON.tokens, from_peers=0))
    with pytest.raises(RemoteError, match=r"no tokens were loaded from peers.*slower"):
        checks.check_shared(unshared, OFF)
    checks.check_shared(unshared, replace(OFF, fewest_tokens=OFF.tokens.computed_on_p))
    with pytest.raises(RemoteError, match="D loaded no tokens"):
        checks.check_handed_off(replace(ON, tokens=replace(ON.tokens, handed_off=0)))


def test_other_logprobs_with_sharing_fail():
    def answers(*logprobs):
        return [{"choices": [{"logprobs": {"top_logprobs": [{"a": -1, "b": one}]}}]} for one in logprobs]

    with pytest.raises(RemoteError, match=r"request 2 by 0\.5"):
        checks.check_answers("route", answers(-2.001, -2.5), answers(-2, -2), 0.01)


def test_saved_results_show_both_tables(tmp_path, capsys):
    misses = Misses(512, [0.101, 0.302, 0.209], [0.1, 0.3, 0.2], {"none": 3})
    Results(fleet=Fleet(32, 1, 0.35, 0.366, [ON, OFF], misses)).save(tmp_path / "results.json")
    assert main(["bench", "--show", str(tmp_path), "--markdown"]) == 0
    printed = capsys.readouterr().out
    assert (
        "| route | off | 1,490 | 10 | 1,000 | 1.50x | 0 | 0 | 55.0 | 55.0 | 90.0 |\n"
        "| route | on | 1,090 | 10 | 1,000 | 1.10x | 400 | 90 slower | 20.0 | 10.0 | 10.0 |\n"
    ) in printed
    assert "| 3 none | 200 | 209 | 2.0 | 1.0 | 9.0 |" in printed
