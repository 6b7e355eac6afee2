"""The settings of published models, in the spellings that their own config.json has."""

NEAR, FAR, RECURRENT = "sliding_attention", "full_attention", "linear_attention"


def _sizes(layers, width, heads, kv_heads, vocabulary, context):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


def _phi(pairs):
    """The factors are made up; there is one for each pair that turns."""
    factors = {
        "short_factor": [1 + pair / 40 for pair in range(pairs)],
        "long_factor": [1.0 + pair for pair in range(pairs)],
    }
    return {
        "model_type": "phi3",
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
        "attention_bias": False,
        "intermediate_size": 8192,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"type": "longrope", **factors},
        "rope_theta": 10000.0,
        "sliding_window": 262144,
        "pad_token_id": None,
    }


_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_parameters": {
        FAR: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        NEAR: {"rope_theta": 1e4, "rope_type": "default"},
    },
}
_QWEN35 = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
}

PUBLISHED = {
    "qwen2.5-7b": _sizes(28, 3584, 28, 4, 152064, 32768)
    | {
        "model_type": "qwen2",
        "intermediate_size": 18944,
        "max_window_layers": 28,
        "rope_theta": 1e6,
        "sliding_window": 131072,
        "use_sliding_window": False,
    },
    "mixtral-8x7b": _sizes(32, 4096, 32, 8, 32000, 32768)
    | {
        "model_type": "mixtral",
        "intermediate_size": 14336,
        "num_local_experts": 8,
        "router_aux_loss_coef": 0.02,
        "sliding_window": None,
    },
    "phi-3.5-mini": _sizes(32, 3072, 32, 32, 32064, 131072) | _phi(48),
    "phi-4-mini": _sizes(32, 3072, 24, 8, 200064, 131072)
    | _phi(48)
    | {
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
    },
    "gpt-oss-20b": _sizes(24, 2880, 64, 8, 201088, 131072)
    | {
        "model_type": "gpt_oss",
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "intermediate_size": 2880,
        "layer_types": [NEAR, FAR] * 12,
        "num_local_experts": 32,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "rope_theta": 150000,
        "swiglu_limit": 7.0,
    },
    "gemma-3-4b": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
    "gemma-4-e2b": _sizes(35, 1536, 8, 1, 262144, 131072)
    | _GEMMA4
    | {
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 6144,
        "layer_types": [NEAR, NEAR, NEAR, NEAR, FAR] * 7,
        "num_global_key_value_heads": None,
        "num_kv_shared_layers": 20,
        "sliding_window": 512,
        "use_double_wide_mlp": True,
    },
    "gemma-4-26b-a4b": _sizes(30, 2816, 16, 8, 262144, 262144)
    | _GEMMA4
    | {
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "num_global_key_value_heads": 2,
        "sliding_window": 1024,
        "top_k_experts": 8,
        "use_bidirectional_attention": "vision",
    },
    "qwen3.5-4b": _sizes(32, 2560, 16, 4, 248320, 262144)
    | _QWEN35
    | {
        "model_type": "qwen3_5_text",
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
    },
    "qwen3.5-35b-a3b": _sizes(40, 2048, 16, 2, 248320, 262144)
    | _QWEN35
    | {
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "shared_expert_intermediate_size": 512,
    },
}
