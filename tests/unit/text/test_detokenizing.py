import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.frontend.detokenizer import Detokenizer
from actors.frontend.stops import StopStrings
from actors.frontend.tokenizer import Tokenizer
from tests.unit.text.kit import EOS, byte_level, encoder, sentence_piece

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def pieces(tokenizer, tokens, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("kind", [byte_level, sentence_piece])
def test_no_piece_holds_part_of_a_character(kind):
    tokenizer = Tokenizer(kind())
    text = "a cat 🦜 says 日本語, naïvely \ufffd"
    written = pieces(tokenizer, tokenizer.encode(text))
    assert "".join(written).lstrip() == text
    assert "" in written[:-1]


@quick
@given(st.lists(st.integers(0, len(byte_level()) + 3), max_size=30), st.booleans())
def test_any_tokens_give_the_text_of_decoding_them_at_once(tokens, skip):
    expected = byte_level().backend_tokenizer.decode(tokens, skip_special_tokens=skip)
    assert "".join(pieces(encoder().tokenizer, tokens, skip_special_tokens=skip)) == expected


def test_a_continuation_keeps_the_space_that_sentence_piece_would_drop():
    tokenizer = Tokenizer(sentence_piece())
    tokens = tokenizer.encode("a cat")[1:]
    assert tokenizer.decode(tokens) == "cat"
    assert "".join(pieces(tokenizer, tokens)) == " cat"


@pytest.mark.parametrize("kind", [byte_level, sentence_piece])
def test_part_of_a_character_is_spelled_by_its_bytes(kind):
    tokenizer = Tokenizer(kind())
    last = tokenizer.encode("€")[-1]
    assert (tokenizer.token_bytes(last), tokenizer.token_text(last)) == (b"\xac", "bytes:\\xac")


def test_defused_text_holds_no_special_token():
    tokenizer = encoder().tokenizer
    assert EOS in tokenizer.encode("a</s>")
    assert not tokenizer.special_tokens & set(tokenizer.encode(tokenizer.defuse("a</s><<turn>")))


def test_a_half_match_is_held_until_it_fails():
    stops = StopStrings(["END"])
    assert [stops.push(piece) for piece in ("the E", "N", "d E")] == ["the ", "", "ENd "]
    assert (stops.flush(), stops.matched) == ("E", None)


def test_a_match_that_passed_unarmed_is_not_found_later():
    stops = StopStrings(["a", "abc"])
    assert stops.push("a", armed=False) + stops.push("x") == "ax"
    assert stops.matched is None


words = st.text("abc", min_size=1, max_size=4)


@quick
@given(st.lists(words, max_size=8), st.lists(words, min_size=1, max_size=3), st.booleans())
def test_stopping_agrees_with_searching_the_whole_text_after_each_piece(arriving, wanted, include):
    stops, written, text = StopStrings(wanted, include=include), "", ""
    for piece in arriving:
        written += stops.push(piece)
        text += piece
        if found := [(text.find(stop), stop) for stop in wanted if stop in text]:
            start, stop = min(found)
            assert (written, stops.matched) == (text[:start] + stop * include, stop)
            return
        assert stops.matched is None
    assert written + stops.flush() == text
