"""Seeded text that reads like no other seed's, with the word lengths and marks of English."""

import random
from functools import lru_cache

_VOCABULARY = (
    "the the the a a an of of to to in in and and for on with is is are was be that it as at by from or not each when "
    "must may should never always before after unless until order invoice refund parcel courier warehouse shelf stock "
    "customer supplier account payment balance receipt discount contract warranty delivery address postcode harbour "
    "kettle blanket lantern bicycle ladder teapot carpet window garden morning evening winter summer week month day "
    "check count send keep hold move open close sign weigh pack return approve explain compare replace confirm cancel "
    "late early damaged missing spare heavy small large local foreign urgent ordinary seasonal temporary available "
    "manager driver clerk auditor policy record figure reason limit price tax fee note list form label box van road "
    "reconciliation authorisation specification responsibility documentation quarterly immediately separately"
)
_WORDS = _VOCABULARY.split()


@lru_cache(maxsize=1024)
def prose(seed, words):
    chance, sentences = random.Random(seed), []
    while words > 0:
        chosen = chance.choices(_WORDS, k=min(words, chance.randint(6, 20)))
        words -= len(chosen)
        chosen[len(chosen) // 2] += chance.choice(("", "", ",", ",", f" {chance.randint(2, 900)}"))
        sentences.append(" ".join(chosen).capitalize() + chance.choice((". ", ". ", ". ", ".\n", ".\n\n")))
    return "".join(sentences).strip()
