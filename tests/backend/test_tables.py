"""C reads from a table what Python put in it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from kit import command

from kina.codegen.tables import c_header, flatten


class Suit(IntEnum):
    HEARTS = 5
    SPADES = -2


class Card(NamedTuple):
    suit: Suit
    marks: Sequence[int]
    is_up: bool


class DealtHand(NamedTuple):
    best: Card
    others: Sequence[Card]
    score: int


READER = """
#include <stdio.h>
#include "tables.h"

static void show(const card *c) {
  printf("%s %ld:", c->suit == SUIT_SPADES ? "spades" : "hearts", c->is_up);
  for (int i = 0; i < c->marks.count; i++) printf(" %ld", ITEMS(c->marks)[i]);
  puts("");
}

int main(void) {
  static const int64_t words[] = {WORDS};
  const dealt_hand *hand = (const dealt_hand *)words;
  show(&hand->best);
  for (int i = 0; i < hand->others.count; i++) show(&ITEMS(hand->others)[i]);
  printf("%ld\\n", hand->score);
}
"""


def test_nested_tables_and_lists_of_any_length(tmp_path):
    others = [Card(Suit.HEARTS, (), False), Card(Suit.SPADES, (7, -8, 1 << 40), True)]
    hand = DealtHand(Card(Suit.SPADES, [3], False), others, 21)
    (tmp_path / "tables.h").write_text(c_header([DealtHand]))
    (tmp_path / "reader.c").write_text(READER)
    words = ",".join(str(int(word)) for word in flatten(hand))
    command("cc", f"-DWORDS={words}", "reader.c", "-o", "reader", cwd=tmp_path)
    lines = command(tmp_path / "reader").stdout.splitlines()
    assert lines == ["spades 0: 3", "hearts 0:", f"spades 1: 7 -8 {1 << 40}", "21"]
