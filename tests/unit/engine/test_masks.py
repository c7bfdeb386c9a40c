"""A thinking budget's states, and masks that leave little or nothing. A token is a character's code."""

import numpy as np
import pytest

from actors.engine.masks import Masks
from actors.engine.thinking import NEVER
from actors.requests import GenerateRequest, InvalidRequestError, ThinkingBudget

END = 0


def codes(text):
    return tuple(text.encode())


def decode(tokens):
    return bytes(tokens).decode()


def allowed(masks):
    bits = np.unpackbits(np.frombuffer(masks.allowed, np.uint8), bitorder="little")
    return decode(np.flatnonzero(bits).tolist())


def masks_for(grammar=None, **fields):
    return Masks(GenerateRequest([1], 99, stop_tokens=frozenset([END]), **fields), 128, grammar, decode)


class Only:
    """A grammar that allows these characters at each place."""

    def __init__(self, *places):
        self.places = iter(places)
        self.advance(None)

    def advance(self, token):
        self.allowed = sum(1 << code for code in codes(next(self.places))).to_bytes(16, "little")


@pytest.mark.parametrize(
    ("start", "budget", "wanted", "written"),
    [
        ("", 3, "abcdefg", "abc</t>\ndefg"),
        ("", 0, "ab", "</t>\nab"),
        ("", 9, "a</t>bcdefghi", "a</t>bcdefghi"),
        ("", 5, "a</t>bcd", "a</t>bcd"),
        ("", 3, "a</xy", "a</t>\nxy"),
        ("<t>", 5, "<t>abcd", "<t>ab</t>\ncd"),
        ("<t>", 3, "\n\n<t>ab", "\n\n<t></t>\nab"),
        ("<t>", 3, "no <t> here", "no <t> here"),
        ("<t>", 3, " <tall>", " <tall>"),
    ],
)
def test_thinking_is_closed_only_if_it_is_open_and_a_move_changes_nothing(start, budget, wanted, written):
    thinking = ThinkingBudget(budget, start, "</t>", codes("</t>\n"))
    masks, text, rest = masks_for(thinking=thinking), "", list(wanted)
    while rest:
        assert masks_for(thinking=thinking, generated=codes(text)).allowed == masks.allowed
        text += allowed(masks) if masks.allowed else rest.pop(0)
        masks.advance(codes(text[-1]))
    assert (text, masks.wakes_at) == (written, NEVER)


def test_closing_waits_for_the_grammar_and_overrules_the_filters():
    thinking = ThinkingBudget(0, "", "]", codes("]"))
    masks = masks_for(Only("ab", "ab]", "ab]"), thinking=thinking, bad_words=(codes("]"), codes("b")))
    assert allowed(masks) == "a"
    masks.advance(codes("a"))
    assert allowed(masks) == "]"
    masks.advance(codes("]"))
    assert allowed(masks) == "a"


def test_a_complete_text_may_end_and_a_dead_end_names_its_field():
    masks = masks_for(Only("ab", "b\0", "b"), allowed_tokens=codes("a"))
    masks.advance(codes("a"))
    assert allowed(masks) == "\0"
    with pytest.raises(InvalidRequestError, match=r"^allowed_token_ids"):
        masks.advance(codes("b"))
    with pytest.raises(InvalidRequestError, match=r"^allowed_token_ids"):
        masks_for(allowed_tokens=(END,), min_tokens=1)
