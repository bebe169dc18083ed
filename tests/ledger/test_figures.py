"""A figure is declared once, in `figures.py`. What cannot follow from that by itself is checked here."""

import re
from pathlib import Path

from spanledger.ledger.figures import FLAG_BITS, FLAGS


def test_no_two_flags_share_a_bit():
    assert len(set(FLAG_BITS.values())) == len(FLAG_BITS)


def test_each_flag_is_in_the_manual():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/ask/gaps.md").read_text()))
    assert FLAGS.keys() - named == set()
