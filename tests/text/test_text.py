"""From tokens to text, on scripted replies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwt_engine.messages import Sampling, Score, Update
from lwt_server.generation.choice import Choice
from lwt_server.generation.job import Prompt
from lwt_server.generation.stops import StopScanner
from lwt_server.text import alpaca
from lwt_server.text.vocabulary import Vocabulary
from tests.helpers.support import EOS, TINY


@pytest.fixture(scope="module")
def vocabulary(base_folder):
    return Vocabulary(base_folder / "tokenizer.json", TINY.vocab_size, EOS)


def play(vocabulary, tokens, stops=(), min_tokens=0):
    """The deltas of a reply that runs out of length at its last token."""
    choice = Choice(0, Prompt([5], Sampling(min_tokens=min_tokens), list(stops)), vocabulary)
    deltas = []
    for count, token in enumerate(tokens, 1):
        finish = "length" if count == len(tokens) else None
        deltas.append(choice.take(Update(0, token, Score(-1, [], []), finish=finish)))
        if deltas[-1].finish:
            break
    return deltas


def reply(vocabulary, text, **options):
    deltas = play(vocabulary, vocabulary.encode(text, special_tokens=True), **options)
    return "".join(delta.text for delta in deltas), deltas[-1].finish


@given(st.text())
def test_tokens_spell_their_text(vocabulary, text):
    assert vocabulary.spell(vocabulary.encode(text, special_tokens=False)) == text.encode()


def test_special_token_text_is_a_token_only_on_request(vocabulary):
    assert vocabulary.encode("<|endoftext|>", special_tokens=True) == [EOS]
    assert len(vocabulary.encode("<|endoftext|>", special_tokens=False)) == len("<|endoftext|>")


def test_eos_is_special_even_if_the_tokenizer_does_not_say_so(base_folder, tmp_path):
    path, original = tmp_path / "tokenizer.json", (base_folder / "tokenizer.json").read_bytes()
    path.write_bytes(original.replace(b'"special": true', b'"special": false'))
    assert path.read_bytes() != original
    vocabulary = Vocabulary(path, TINY.vocab_size, EOS)
    assert reply(vocabulary, "a<|endoftext|>") == ("a", "length")
    assert EOS not in vocabulary.encode("<|endoftext|>", special_tokens=False)


@given(st.lists(st.integers(0, TINY.vocab_size - 1), min_size=1))
def test_any_tokens_stream_as_they_decode_at_once(vocabulary, tokens):
    text = "".join(delta.text for delta in play(vocabulary, tokens))
    assert text == vocabulary.spell(t for t in tokens if t != EOS).decode(errors="replace")


def test_a_character_is_held_until_it_is_whole(vocabulary):
    tokens = vocabulary.encode("a😊b", special_tokens=False)
    deltas = play(vocabulary, tokens)
    assert [delta.text for delta in deltas] == ["a", "", "", "", "😊", "b"]
    assert [delta.scored[0].offset for delta in deltas] == [0, 1, 1, 1, 1, 2]
    assert [delta.text for delta in play(vocabulary, tokens[:3])] == ["a", "", "\ufffd"]
    assert vocabulary.labels[tokens[1]] == r"bytes:\xf0"


def test_every_token_has_its_own_label(vocabulary):
    assert len(set(vocabulary.labels)) == TINY.vocab_size


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("ab###x", {"stops": ["###"]}, ("ab", "stop")),
        ("a#", {"stops": ["###"]}, ("a#", "length")),
        ("a#<|endoftext|>", {"stops": ["###"]}, ("a#", "length")),
        ("a<|endoftext|>b", {"stops": ["<|endoftext|>"]}, ("a", "stop")),
        ("a<|endoftext|>b", {"stops": ["<|endoftext|>"], "min_tokens": 2}, ("ab", "length")),
        ("a\n<|endoftext|>bc", {"stops": ["\n<|endoftext|>b"]}, ("a", "stop")),
        ("a\n<|endoftext|>c", {"stops": ["\n<|endoftext|>b"]}, ("a\nc", "length")),
        ("a<|endoftext|>b", {"stops": ["end", "<"]}, ("ab", "length")),
        ("a😊b", {"stops": ["😊"]}, ("a", "stop")),
        ("a.b.c", {"stops": ["."], "min_tokens": 2}, ("a.b", "stop")),
        ("Hi\n\n### Instruction:\nmore", {"stops": alpaca.STOPS}, ("Hi", "stop")),
        ("Hi\n### Input:", {"stops": alpaca.STOPS}, ("Hi", "stop")),
        ("Hi\n\n### Notes\n", {"stops": alpaca.STOPS}, ("Hi\n\n### Notes\n", "length")),
    ],
)
def test_stop_strings(vocabulary, script, options, expected):
    assert reply(vocabulary, script, **options) == expected


parts = st.lists(st.sampled_from(["a", "b", "é", "<|endoftext|>"]), min_size=1, max_size=8)


@given(parts, parts.map(lambda stop: "<|endoftext|>".join(["", *stop[:1]])), st.booleans())
def test_a_stop_with_a_special_token_is_neither_shown_nor_logged(vocabulary, parts, stop, is_real):
    text, deltas = "".join(parts) + stop + "z", []
    choice = Choice(0, Prompt([5], Sampling(), [stop]), vocabulary)
    for token in vocabulary.encode(text, special_tokens=is_real):
        deltas.append(choice.take(Update(0, token)))
        if deltas[-1].finish:
            break
    before = text.partition(stop)[0]
    shown = before.replace("<|endoftext|>", "") if is_real else before
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish) == (shown, "stop")
    assert choice.shown() == vocabulary.encode(before, special_tokens=is_real)


@given(st.lists(st.text("ab#", max_size=4)), st.lists(st.text("ab#", min_size=1, max_size=4)))
def test_the_scanner_holds_back_only_what_it_must(pieces, stops):
    scanner, seen, shown = StopScanner(stops), "", ""
    for piece in pieces:
        text, stopped = scanner.feed(piece)
        seen, shown = seen + piece, shown + text
        matches = [seen.index(stop) for stop in stops if stop in seen]
        assert stopped == bool(matches)
        if stopped:
            assert shown == seen[: min(matches)]
            return
        held = seen.removeprefix(shown)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert shown + scanner.flush() == seen
