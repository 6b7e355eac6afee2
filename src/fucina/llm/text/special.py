"""Which tokens steer a conversation, and which of those end a reply."""

import re
from collections.abc import Collection, Mapping

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from fucina.llm.text import keys

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_CONTROL_SHAPE = re.compile(rf"<[|{_BAR}].+[|{_BAR}]>|<\|\w+>|<\w+\|>")

_END_OF_TURN = (
    *("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|eot|>", "<|EOT|>"),
    *("<|return|>", "<|eom_id|>", "<|call|>", "<|tool_response>"),
)
_END_OF_TEXT = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>"),
    f"<{_BAR}end▁of▁sentence{_BAR}>",
)


def looks_like_control(text: str) -> bool:
    """Checkpoints often fail to flag `<|role|>` tokens as special, so their shape counts too."""
    return _CONTROL_SHAPE.fullmatch(text) is not None


def control_tokens(backend: Backend) -> dict[int, AddedToken]:
    """Return, by id, the tokens that only a template may write."""
    return {
        index: token
        for index, token in backend.get_added_tokens_decoder().items()
        if token.special or looks_like_control(token.content)
    }


def end_of_turn_names(controls: Collection[str]) -> list[str]:
    """Return those of the control tokens that end a turn by custom."""
    names = [name for name in _END_OF_TURN if name in controls]
    if "<|return|>" in names and "<|end|>" in names:
        names.remove("<|end|>")  # In the Harmony format it ends a channel, and the turn goes on.
    return names


def stop_ids(metadata: keys.Metadata, controls: Mapping[str, int], size: int) -> frozenset[int]:
    """Return the ids that end a reply. GGUF has keys for three; names stand in for the rest."""
    declared = (keys.NAMED_IDS["eos_token"], keys.EOT_ID, keys.EOM_ID)
    ids = [keys.token_id(metadata, key, size) for key in declared]
    if keys.STOP_IDS in metadata:
        listed = keys.numbers(metadata, keys.STOP_IDS)
        ids += [keys.checked_id(index, keys.STOP_IDS, size) for index in listed]
    else:
        ids += [controls.get(name) for name in (*end_of_turn_names(controls), *_END_OF_TEXT)]
    return frozenset(index for index in ids if index is not None)
