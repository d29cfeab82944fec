"""The bytes that each token adds to an output's text."""

import functools
from typing import NamedTuple

import numpy as np

from jaxspec.text.detokenizer import OutputDecoder
from jaxspec.text.tokenizer import Tokenizer

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""A byte-level vocabulary, like GPT-2's, spells each byte with one of these letters."""


class TokenBytes(NamedTuple):
    """Token `t` is `joined[starts[t] : starts[t] + lengths[t]]`. A special token has no bytes."""

    joined: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


@functools.lru_cache(maxsize=4)
def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> TokenBytes:
    decoder, names = OutputDecoder(tokenizer, tokenizer.encode("a", False)), tokenizer.tokens()

    def spelt(token: int) -> bytes:
        if token in tokenizer.byte_ids:
            return bytes.fromhex(names[token][3:5])
        text = decoder.decode([token]) if token in names else ""
        splits_a_character = "\ufffd" in text
        if splits_a_character and _BYTE_OF_LETTER.keys() >= set(names[token]):
            return bytes(_BYTE_OF_LETTER[letter] for letter in names[token])
        return text.encode()

    pieces = [spelt(token) for token in range(vocab_size)]
    lengths = np.array([len(piece) for piece in pieces])
    return TokenBytes(
        np.frombuffer(b"".join(pieces), np.uint8), lengths.cumsum() - lengths, lengths
    )
