"""Rebuilds an engine's cache from its ZeroMQ events, as a cache-aware router does. It imports no vLLM."""

from collections import Counter
from typing import NamedTuple

import msgpack
import zmq


class Entry(NamedTuple):
    parent: int | None
    tokens: tuple
    keys: list | None
    lookahead: list | None


class Subscriber:
    def __init__(self, endpoint):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self._sequence = None
        self.entries = {}  # By group and hash.
        self.copies = Counter()  # vLLM announces every physical block, even if another has its hash.
        self.kinds = {}  # By group.
        self.orphans = []  # Of full attention: announced before their parent, or without it.
        self.history = []  # ("stored" or "removed", group, hash), or ("cleared",).

    def close(self):
        self._socket.close(linger=0)

    def receive(self, timeout_s=10):
        """The next batch's events, not yet applied. None if there is none in time."""
        if not self._socket.poll(timeout_s * 1000):
            return None
        _topic, number, payload = self._socket.recv_multipart()
        sequence = int.from_bytes(number, "big")
        assert self._sequence in (None, sequence - 1), "a batch was lost"
        self._sequence = sequence
        return msgpack.unpackb(payload)[1]

    def apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.entries.clear()
            self.copies.clear()
            self.history.append(("cleared",))
        elif event["type"] == "BlockStored":
            self._store(event)
        else:
            for block_hash in event["block_hashes"]:
                self._remove((event["group_idx"], block_hash))

    def groups(self, kind):
        return [group for group, found in self.kinds.items() if found == kind]

    def prefixes(self, group):
        """By hash, the tokens from the prompt's start. It raises KeyError on a chain with a link missing."""

        def tokens(block_hash):
            if block_hash is None:
                return ()
            entry = self.entries[group, block_hash]
            return tokens(entry.parent) + entry.tokens

        return {block_hash: tokens(block_hash) for owner, block_hash in self.entries if owner == group}

    def counts(self, what, group):
        return Counter(step[2] for step in self.history if step[:2] == (what, group))

    def _store(self, event):
        group, parent, size = event["group_idx"], event["parent_block_hash"], event["block_size"]
        self.kinds[group] = event["kv_cache_spec_kind"]
        for index, block_hash in enumerate(event["block_hashes"]):
            if (
                self.kinds[group] == "full_attention"
                and parent is not None
                and not self.copies[group, parent]
            ):
                self.orphans.append(block_hash)
            tokens = tuple(event["token_ids"][index * size : (index + 1) * size])
            lookahead = event["lookahead_token_ids"][index] if event.get("lookahead_token_ids") else None
            self.entries[group, block_hash] = Entry(parent, tokens, event["extra_keys"][index], lookahead)
            self.copies[group, block_hash] += 1
            self.history.append(("stored", group, block_hash))
            parent = block_hash

    def _remove(self, key):
        assert self.copies[key], f"{key} is removed but not announced"
        self.copies[key] -= 1
        if not self.copies[key]:
            del self.entries[key]
        self.history.append(("removed", *key))
