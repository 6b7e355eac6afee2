"""Small random models, made and saved by transformers, for tests of whole models."""

import copy
import functools
import json

import safetensors.torch
import tokenizers
import torch
import transformers

VOCABULARY = 384
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_CORPUS = (
    "The smith heats the iron in the forge until it glows, and then she hammers it on the anvil. "
    "What is the capital of France? The capital of France is Paris, which stands on the Seine. "
    "A user asks a question, the system sets the rules, and the assistant writes an answer. "
    "Hello world! Once upon a time there were three little models that learned to count to 100."
)

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
    "tie_word_embeddings": False,
}
# Of a head's eight pairs, these settings leave two as they are, blend one, and slow the rest.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "norm_topk_prob": True,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
_PHI = _LLAMA | {
    "pad_token_id": None,
    "sliding_window": 40,
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
        "long_factor": [1.2, 2.0, 3.0, 4.0, 5.0, 6.0],
    },
}
_GPT_OSS = {"head_dim": 16, "sliding_window": 12, "rope_parameters": YARN | {"truncate": False}}
_NEAR, _FAR = "sliding_attention", "full_attention"
_GEMMA = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": [_NEAR, _NEAR, _FAR],
    "head_dim": 32,
    "sliding_window": 12,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
}
_GEMMA3 = _GEMMA | {
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        _NEAR: {"rope_type": "default", "rope_theta": 200.0},
        _FAR: {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0},
    },
}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "rope_parameters": {
        _NEAR: {"rope_type": "default", "rope_theta": 200.0},
        _FAR: {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
    },
}
_GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [_NEAR, _NEAR, _FAR, _NEAR, _FAR],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
_GEMMA4_EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}
_QWEN35 = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", _FAR, "linear_attention"],
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_QWEN35_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 32,
}
_CONFIGS = {
    "llama": ("llama", _LLAMA),
    "llama3": ("llama", _LLAMA | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 12, "head_dim": 32}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 32}),
    "qwen3moe": ("qwen3_moe", _LLAMA | _QWEN_EXPERTS),
    "mixtral": ("mixtral", _LLAMA | _EXPERTS),
    "qwen2": ("qwen2", _LLAMA | {"rope_parameters": YARN}),
    "smollm3": ("smollm3", _LLAMA | {"num_hidden_layers": 4, "pad_token_id": None}),
    "phi3": ("phi3", _PHI),
    "gpt_oss": ("gpt_oss", _LLAMA | _EXPERTS | _GPT_OSS),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4": ("gemma4_text", _GEMMA4 | _GEMMA4_SMALL),
    "gemma4moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "qwen35": ("qwen3_5_text", _QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", _QWEN35 | _QWEN35_EXPERTS),
}
KINDS = tuple(_CONFIGS)


def tiny_checkpoint(kind, folder, stored=torch.float32, **config_overrides):
    """Save a float32 model of one of `KINDS` in `folder`, with a tokenizer, and return it.

    Its weights are rounded to the type `stored`, and saved so.
    """
    config = tiny_config(kind, **config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return save_random(model, folder, stored)


def tiny_config(kind, **overrides):
    model_type, settings = _CONFIGS[kind]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(tokens | settings | overrides)
    )


def save_random(model, folder, stored=torch.float32):
    _randomise(model.eval())
    transformers.logging.disable_progress_bar()
    _cast_weights(model, stored)
    model.save_pretrained(folder)
    _cast_weights(model, torch.float32)
    tiny_tokenizer().save_pretrained(folder)
    return model


def reference_logits(model, token_ids):
    """Return transformers' logits, as [tokens, vocabulary]."""
    with torch.no_grad():
        return (
            model(torch.tensor([list(token_ids)], device=model.device))
            .logits[0]
            .float()
            .cpu()
            .numpy()
        )


@functools.cache
def tiny_tokenizer():
    """Return a byte-level BPE tokenizer of `VOCABULARY` tokens, with ChatML's control tokens."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def _cast_weights(model, dtype):
    """Unlike `model.to`, this leaves the rotary frequencies as they are."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


@torch.no_grad()
def _randomise(model):
    """Keep activations near unit size, so that attention is sharp and every setting matters."""
    generator = torch.Generator(model.device).manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, device=model.device)
        if name.endswith("gate_up_proj_bias"):  # Large enough to reach the clamps.
            parameter.copy_(3 * noise)
        elif name.endswith("bias"):
            parameter.copy_(0.2 * noise)
        elif name.endswith(("sinks", "A_log")):  # Some heads take much, or remember for long.
            parameter.copy_(noise + (3 if name.endswith("sinks") else -2))
        elif parameter.ndim == 1:
            # Some families' norms add one to their weights, and so start from zero.
            usual = 1 if parameter.any() else 0
            unscaled = name.endswith("q_norm.weight") and "gemma4" in model.config.model_type
            parameter.copy_((usual + 0.2 * noise) * (1.5 * len(noise) ** -0.5 if unscaled else 1))
        else:
            # GPT-2's layers keep their matrices as [inputs, outputs].
            inputs = parameter.shape[0 if ".c_" in name else -1]
            parameter.copy_(1.4 * noise / inputs**0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2, generator=generator)


def edit_json(path, **changes):
    """Set some fields of a JSON file. `...` removes a field."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not ...}))


def edit_weights(folder, changes):
    """Set some tensors of a checkpoint. None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes()) | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, path)
