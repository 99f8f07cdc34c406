"""Splitting a long document into passages, since a tokenizer allocates about 130 bytes per input character."""

import re
from collections.abc import Iterable, Iterator

PASSAGE_CHARACTERS = 2**14
# Longer strings are split into passages before tokenization.
MAX_UNSPLIT_CHARACTERS = 2**20

_PASSAGE = re.compile(rf"(?s).{{1,{PASSAGE_CHARACTERS}}}\S{{0,100}}")
_WORD_BOUNDARY = re.compile(r"(?<=\S) (?=\S)")


def split_into_passages(text: str) -> Iterator[str]:
    """Yield consecutive substrings of `text`, of about `PASSAGE_CHARACTERS` characters each."""
    return (match[0] for match in _PASSAGE.finditer(text))


def align_passages(passages: Iterable[str]) -> Iterator[str]:
    """Move each boundary to the next single space between two words, which no token spans."""
    previous = None
    for passage in passages:
        boundary = 0
        if previous is not None:
            if match := _WORD_BOUNDARY.search(passage):
                boundary = match.start()
            yield previous + passage[:boundary]
        previous = passage[boundary:]
    if previous is not None:
        yield previous
