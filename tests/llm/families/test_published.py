"""The shapes of published models: whole without weights, and a few layers with random ones."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import transformers

import fucina
from fucina.errors import CapacityError
from fucina.llm.compiler.passes import fuse
from fucina.llm.families import Tensor, build_graph, convert_checkpoint
from fucina.llm.formats import BF16, F16
from fucina.llm.gguf import read_gguf
from fucina.llm.kernels import backend_for
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits, plan_memory
from fucina.llm.runtime.placement import Placement
from tests.llm.checkpoints import VOCABULARY, reference_logits, save_random
from tests.llm.families.published import FAR, NEAR, PUBLISHED, RECURRENT
from tests.llm.families.untied import untied_text
from tests.llm.measures import chunked_logits, log_probabilities, mean_kl

# Keys and values for each position, and recurrent state for each sequence, in elements.
KEPT = {
    "qwen2.5-7b": (2 * 28 * 4 * 128, 0),
    "mixtral-8x7b": (2 * 32 * 8 * 128, 0),
    "phi-3.5-mini": (2 * 32 * 32 * 96, 0),
    "phi-4-mini": (2 * 32 * 8 * 128, 0),
    "gpt-oss-20b": (2 * 24 * 8 * 64, 0),
    "gemma-3-4b": (2 * 34 * 4 * 256, 0),
    "gemma-4-e2b": (2 * (12 * 256 + 3 * 512), 0),
    "gemma-4-26b-a4b": (2 * (25 * 8 * 256 + 6 * 2 * 512), 0),  # Five such layers, and padding.
    "qwen3.5-4b": (2 * 8 * 4 * 256, 24 * (32 * 128 * 128 + 3 * 8192)),
    "qwen3.5-35b-a3b": (2 * 10 * 2 * 256, 30 * (32 * 128 * 128 + 3 * 8192)),
}


def model_of(config):
    built = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    return transformers.AutoModelForCausalLM.from_config(
        built, attn_implementation="eager", trust_remote_code=False
    )


def placed(name, device):
    """Return a model's graph and weights' places, from the tensors that transformers gives it."""
    with torch.device("meta"):
        shapes = model_of(PUBLISHED[name]).state_dict()
    tensors = {key: Tensor(key, tuple(each.shape), BF16, None) for key, each in shapes.items()}
    graph = build_graph(*convert_checkpoint(PUBLISHED[name], tensors, name))
    assert sum(map(math.prod, graph.weights.values())) >= sum(t.numel() for t in shapes.values())
    stages = fuse(graph)
    return graph, stages, Placement(stages, dict.fromkeys(graph.weights, F16), backend_for(device))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_whole_model_is_planned(cpu, monkeypatch, name):
    monkeypatch.setattr(cpu, "free_bytes", lambda: 2**40)
    graph, stages, placement = placed(name, cpu)
    plan = plan_memory(stages, placement, Limits(), graph.context)
    assert plan.context == PUBLISHED[name].get("max_position_embeddings", 131072)
    assert (plan.pool_shape[1] // 32, plan.state_length) == KEPT[name]


def test_recurrent_states_count_against_memory(cpu, monkeypatch):
    graph, stages, placement = placed("qwen3.5-4b", cpu)
    monkeypatch.setattr(cpu, "free_bytes", lambda: placement.size + 3 * 2**30)
    plan = plan_memory(stages, placement, Limits(), graph.context)
    assert 8 <= plan.sequences <= 15
    assert plan.kv_bytes + plan.state_bytes + plan.scratch_bytes <= 3 * 2**30
    with pytest.raises(CapacityError, match="of recurrent state"):
        plan_memory(stages, placement, Limits(context=90_000), graph.context)


# Each keeps its width, its heads and its number of experts. Experts are narrower.
_TWO = {"num_hidden_layers": 2, "layer_types": [NEAR, FAR], "sliding_window": 128}
_MIXED = {"num_hidden_layers": 2, "layer_types": [RECURRENT, FAR]}
CUT = {
    "qwen2.5-7b": {"num_hidden_layers": 1},
    "mixtral-8x7b": {"num_hidden_layers": 1, "intermediate_size": 512},
    "phi-3.5-mini": {"num_hidden_layers": 1},
    "phi-4-mini": {"num_hidden_layers": 1},
    "gpt-oss-20b": _TWO | {"intermediate_size": 96},
    "gemma-3-4b": _TWO,
    "gemma-4-e2b": _TWO
    | {
        "num_hidden_layers": 4,
        "layer_types": [NEAR, FAR] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma-4-26b-a4b": _TWO | {"moe_intermediate_size": 32},
    "qwen3.5-4b": _MIXED,
    "qwen3.5-35b-a3b": _MIXED | {"moe_intermediate_size": 32},
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_full_width_layers_agree_with_transformers(request, tmp_path, backend, name):
    device = request.getfixturevalue(backend)
    # A random tied head gives nearly all of the probability to the last token, whatever else.
    config = PUBLISHED[name] | CUT[name] | {"vocab_size": VOCABULARY, "tie_word_embeddings": False}
    model = save_random(model_of(config), tmp_path, stored=torch.float16)
    (tmp_path / "config.json").write_text(json.dumps(config))
    routed = any("expert" in key and value for key, value in config.items() if "num" in key)

    def both(quant, text):
        artifact = read_gguf(fucina.compile(tmp_path, tmp_path / "model.gguf", quant))
        engine = start_engine(artifact, device, Limits(512, quant))
        actual = chunked_logits(engine, text, [64, 64, 1, 1, 2, 60, 7, 1])
        return reference_logits(model, text), actual

    rng = np.random.default_rng(0)
    text = rng.integers(0, VOCABULARY, 200).tolist()
    expected, actual = map(log_probabilities, both("F32", text))
    assert 1 < expected.std() < 3
    errors = np.abs(actual - expected).max(axis=1)
    divergence = mean_kl(*both("F16", untied_text(model, 200, rng) if routed else text))
    print(f"{name}: largest error at F32 {errors.max():.1e}, mean KL at F16 {divergence:.1e}")
    assert (~(errors < 2e-3)).mean() <= (0.01 if routed else 0)  # Near-tied routes may flip.
    assert divergence < 1e-4  # One wrong expert in the steps of one token gives 2e-4 or more.
