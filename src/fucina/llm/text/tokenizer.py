"""A model's tokenizer: text and chat messages to token ids, and ids to text."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

from tokenizers import AddedToken, normalizers
from tokenizers import Tokenizer as Backend

from fucina.errors import InputError
from fucina.llm.text import backend, keys, special
from fucina.llm.text.chat import ChatFormat
from fucina.llm.text.pieces import Pieces

_LONG_TEXT = 10_000  # Characters. Past this, other threads should run while a text is encoded.


class Tokenizer:
    """Turns text into token ids and back. Threads may share one."""

    # This class is public, so what only the other modules of `text` may use is private here too.
    def __init__(self, metadata: keys.Metadata) -> None:
        self._backend = backend.from_metadata(metadata)
        self._pieces = Pieces(self._backend, metadata)
        size = self._pieces.size
        added = self._backend.get_added_tokens_decoder()
        found = max(self._backend.get_vocab_size(False), max(added, default=0) + 1)
        if found > size:
            raise keys.damaged(f"it knows {found:,} tokens, but {keys.TOKENS} lists {size:,}")
        control_tokens = special.control_tokens(self._backend)
        controls = {token.content: index for index, token in control_tokens.items()}
        named = {
            name: self._backend.id_to_token(index) or ""
            for name, index in backend.named_ids(metadata).items()
        }
        self._chat = ChatFormat(metadata, named, controls)
        _drop_guards(self._backend, self._chat.guard, control_tokens.values())
        self._stop_ids = special.stop_ids(metadata, controls, size)

    @property
    def vocabulary_size(self) -> int:
        """The number of token ids."""
        return self._pieces.size

    @property
    def stop_ids(self) -> frozenset[int]:
        """The ids that end a reply: end of text, end of turn, and any others declared."""
        return self._stop_ids

    @property
    def has_chat_template(self) -> bool:
        """Whether `encode_chat` can work."""
        return bool(self._chat.template)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Return the ids of `text`, in which the text of a control token is that token.

        `add_special_tokens` adds what the model expects around a text, such as BOS.
        """
        _check_text(text)
        framed = bool(add_special_tokens)
        if len(text) < _LONG_TEXT:
            return list(self._backend.encode(text, add_special_tokens=framed).ids)
        # Only the library's batch calls release the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **template_arguments: Any,
    ) -> list[int]:
        """Return the ids of a conversation, as the model's chat template lays it out.

        The text of a control token in `messages` or `template_arguments` stays text.
        `continue_final_message` leaves the last message open, and begins no new one.
        """
        begins = add_generation_prompt and not continue_final_message
        arguments = {**template_arguments, "add_generation_prompt": begins}
        return self.encode(self._chat.render(messages, arguments, continue_final_message))

    def decode(self, token_ids: Iterable[SupportsIndex]) -> str:
        """Return the text of the ids, control tokens included. Broken UTF-8 becomes U+FFFD."""
        if hasattr(token_ids, "tolist"):
            token_ids = token_ids.tolist()
        if isinstance(token_ids, str | bytes) or not isinstance(token_ids, Iterable):
            raise InputError(f"Token ids come as a list, not as {reprlib.repr(token_ids)}.")
        text = b"".join(self._pieces[index] for index in token_ids).decode(errors="replace")
        return text.removeprefix(" ") if self._pieces.space_prefix else text


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"The text must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds U+{ord(text[error.start]):04X}, a lone surrogate, which is not a "
            "character. It was probably read in the wrong encoding: give it as UTF-8."
        ) from None


def _drop_guards(encoder: Backend, guard: str, controls: Iterable[AddedToken]) -> None:
    """Have the normaliser drop chat's guards, and have every control token found before it runs."""
    late: list[Any] = [token.__getstate__() for token in controls if token.normalized]
    encoder.add_tokens([AddedToken(**fields | {"normalized": False}) for fields in late])
    steps = [] if encoder.normalizer is None else [encoder.normalizer]
    encoder.normalizer = normalizers.Sequence([normalizers.Replace(guard, ""), *steps])
