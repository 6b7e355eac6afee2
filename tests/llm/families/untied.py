"""Random texts on which a model's choice of experts does not hang on rounding.

Rounding to halves moves a router's logits by up to 0.4% of their deviation. Where two experts are
nearer than that, either is right, and with random weights the other one changes all that follows:
in the worst of twelve such roundings, transformers' gpt-oss has a mean KL of 1e-2 from itself.
"""

import copy
import inspect

import torch
import transformers
from torch.overrides import TorchFunctionMode

_LEAST_MARGIN = 0.015
"""Of the deviation of a token's logits."""


class _Margins(TorchFunctionMode):
    """Notes by how much each last chosen expert leads the first one left out."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.topk:
            scores, used = args[0].flatten().sort(descending=True).values, result.values.numel()
            logits = scores.log() if scores[-1] >= 0 else scores  # Some choose after a softmax.
            self.seen.append(float((logits[used - 1] - logits[used]) / logits.std()))
        return result


@torch.no_grad()
def untied_text(model, length, rng):
    """Draw tokens one by one, and draw again where any layer's route is near-tied."""
    text, cache = [], transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for token in rng.integers(0, model.config.vocab_size, 5 * length).tolist():
        trial = copy.deepcopy(cache)
        with _Margins() as margins:
            model(torch.tensor([[token]]), **{name: trial})
        if min(margins.seen) >= _LEAST_MARGIN:
            text, cache = [*text, token], trial
        if len(text) == length:
            return text
    raise AssertionError("Nearly all of this model's routes are near-tied.")
