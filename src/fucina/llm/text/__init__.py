"""Text to token ids and back: tokenizers, chat templates, and streaming with stop strings."""

from fucina.llm.text.checkpoint import TOKENIZER_FILES, tokenizer_metadata
from fucina.llm.text.stream import TextStream
from fucina.llm.text.tokenizer import Tokenizer

__all__ = ["TOKENIZER_FILES", "TextStream", "Tokenizer", "tokenizer_metadata"]
