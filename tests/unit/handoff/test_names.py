import hashlib

import msgpack
import pytest

from nixl_connector.handoff.names import Media, Prompt, name_of

IDS = list(range(200))


def shared(one, other, also_at=()):
    return name_of(one).shared_tokens(name_of(other, also_at))


def test_the_digest_is_the_documented_one():
    """Engines of different releases must agree on it."""
    state = hashlib.sha256(msgpack.packb(["nixl-connector name 1", ["salt", None]]))
    state.update(msgpack.packb([list(range(64)), [["picture", 3, 10]], b""]))
    link = state.digest()[:16]
    state.update(msgpack.packb([list(range(64, 70)), [], b""]))
    name = name_of(Prompt(range(70), ("salt", None), (Media("picture", 3, 10),)))
    assert (name.tokens, name.chain, name.tails) == (70, link, {70: state.digest()[:16]})
    assert name.digest.hex() == "93a071e661937d351104d8c800e0cd80"


@pytest.mark.parametrize(("edited_at", "proven"), [(0, 0), (63, 0), (64, 64), (191, 128), (199, 192)])
def test_an_edit_leaves_the_whole_strides_before_it(edited_at, proven):
    edited = [-5 if at == edited_at else token for at, token in enumerate(IDS)]
    assert shared(Prompt(IDS), Prompt(edited)) == proven


@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 128])
def test_equal_prompts_share_everything(tokens):
    assert shared(Prompt(IDS[:tokens]), Prompt(tuple(IDS[:tokens]))) == tokens


def test_a_longer_prompt_proves_all_of_the_shorter_if_told_its_length():
    assert shared(Prompt(IDS[:100]), Prompt(IDS)) == 64
    assert shared(Prompt(IDS[:100]), Prompt(IDS), also_at=[100]) == 100
    assert shared(Prompt(IDS[:100]), Prompt([*IDS[:99], 0, 0]), also_at=[100]) == 64
    assert shared(Prompt(IDS), Prompt(IDS[:100]), also_at=[200]) == 64


@pytest.mark.parametrize(
    ("one", "other"),
    [((None,), ("salt",)), ((None,), ("",)), (("ab", "c"), ("a", "bc")), ((None,), (None, "lora", "/path"))],
)
def test_another_salt_or_lora_shares_nothing(one, other):
    assert shared(Prompt(IDS, one), Prompt(IDS, other)) == 0


@pytest.mark.parametrize("media", [(), (Media("dog", 120, 20),), (Media("cat", 121, 20),)])
def test_media_count_from_their_first_token(media):
    assert shared(Prompt(IDS, media=(Media("cat", 120, 20),)), Prompt(IDS, media=media)) == 64


def test_embeddings_count_row_by_row():
    rows, edited = bytearray(800), bytearray(800)
    edited[130 * 4] = 1
    assert shared(*(Prompt([-1] * 200, embeddings=memoryview(data)) for data in (rows, edited))) == 128
