"""Prompts of a known length without a tokenizer: after a space, each word is commonly one token."""

import random

_TEXT = """
time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work government number night point home water room
mother area money story fact month lot right study book eye job word business issue side kind head house
service friend father power hour game line end member law car city community name team minute idea body
information back parent face level office door health person art war history party result change morning
reason research girl moment air teacher force education foot boy age policy music market sense nation plan
college interest death experience effect class control care field development role effort rate heart drug
show leader light voice wife police mind price report decision son view town road arm difference value
building action model season society tax director position player record paper space ground form event
matter center couple site project activity star table need court oil situation cost industry figure street
image phone data picture practice piece land product doctor wall patient worker news test movie north love
support technology step baby computer type attention film tree source hair window evidence truth song energy
river stone bridge garden salt bread glass horse island letter mountain forest winter summer green red blue
"""
WORDS = _TEXT.split()


def random_text(rng: random.Random, tokens: int) -> str:
    """Every word follows a space, so that texts can be joined without changing their tokens."""
    return "".join(f" {word}" for word in rng.choices(WORDS, k=tokens))
