"""The architectures of the tiny models, and the ways in which their folders are laid out."""

from dataclasses import dataclass
from typing import Any

import torch

TOKENIZER_SIZE = 301
SPECIAL_TOKENS = ["<s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>", "</s>"]
BEGIN_OF_TEXT = SPECIAL_TOKENS.index("<s>")
END_OF_TURN = SPECIAL_TOKENS.index("<|end|>")
END_OF_TEXT = SPECIAL_TOKENS.index("</s>")


PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' + message['content'] + '<|end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)

# The loops rely on trim_blocks and lstrip_blocks, which `transformers` turns on.
ELABORATE_TEMPLATE = """\
{% set state = namespace(system='Be helpful.') %}
{% for message in messages %}
    {% if message.role == 'system' %}
        {% set state.system = message.content.strip() %}
        {% break %}
    {% endif %}
{% endfor %}
{{ bos_token }}<|system|>{{ state.system.rstrip('.').upper() }}{{ eos_token }}
{% for message in messages %}
    {% if message.role.startswith('sys') %}
        {% continue %}
    {% elif message.role not in ['user', 'assistant'] %}
        {{ raise_exception('Unknown role: ' ~ message.role) }}
    {% endif %}
<|{{ message.role }}|>
{{ message.content.split('</think>')[-1].lstrip('\\n') }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|assistant|>
{% endif %}
"""


@dataclass(frozen=True)
class Checkpoint:
    """One model's architecture and the way its folder is laid out."""

    name: str
    config: dict[str, Any]
    dtype: torch.dtype
    end_tokens: int | list[int] = END_OF_TURN
    max_shard_size: str = "1MB"
    transformers_4_spelling: bool = False
    template: str = PLAIN_TEMPLATE
    template_in_own_file: bool = False


COMMON_CONFIG = {
    "vocab_size": TOKENIZER_SIZE,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BEGIN_OF_TEXT,
    "eos_token_id": END_OF_TURN,
}

SPARSE_CONFIG: dict[str, Any] = {
    "hidden_size": 24,
    "intermediate_size": 14,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
}
QWEN_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 10}
DEEPSEEK = {
    "model_type": "deepseek_v2",
    "num_key_value_heads": 4,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 10,
    "routed_scaling_factor": 1.7,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 200.0,
        "factor": 16.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 0.707,
    },
}
GRANITE_MULTIPLIERS = {
    "embedding_multiplier": 2.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
}
GRANITE_HYBRID = GRANITE_MULTIPLIERS | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "shared_intermediate_size": 20,
    "mamba_n_heads": 2,
}
SPARSE_FAMILIES: dict[str, dict[str, Any]] = {
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 5,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.25,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.75,
    },
    "granite4-moe": GRANITE_HYBRID | {"num_local_experts": 3},
    "olmoe": {"model_type": "olmoe", "num_experts": 5, "clip_qkv": 2.0, "pad_token_id": None},
    "qwen2-moe": {
        "model_type": "qwen2_moe",
        **QWEN_EXPERTS,
        "shared_expert_intermediate_size": 18,
        "mlp_only_layers": [1],
    },
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        **QWEN_EXPERTS,
        "head_dim": 8,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 9},
    "deepseek-v2": DEEPSEEK
    | {"q_lora_rank": 9, "topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2},
    "deepseek-v2-lite": DEEPSEEK
    | {"q_lora_rank": None, "first_k_dense_replace": 1, "norm_topk_prob": True},
}

SMALL_CONFIG: dict[str, Any] = {
    "hidden_size": 24,
    "intermediate_size": 28,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "pad_token_id": None,
}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 5, "sliding_window": 9}
SMALL_FAMILIES: dict[str, dict[str, Any]] = {
    "granite": {"model_type": "granite", **GRANITE_MULTIPLIERS},
    "granite4": GRANITE_HYBRID | {"num_local_experts": 0},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "olmo2": {"model_type": "olmo2", "tie_word_embeddings": False},
    "olmo3": {
        "model_type": "olmo3",
        "num_hidden_layers": 4,
        "sliding_window": 9,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
            "full_attention": {
                "rope_type": "yarn",
                "rope_theta": 700.0,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            },
        },
    },
    "phi3": {
        "model_type": "phi3",
        "hidden_size": 32,
        "sliding_window": 11,
        # The greedy continuation begins below this length, and ends beyond it.
        "original_max_position_embeddings": 20,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 300.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.1, 1.3, 1.6],
            "long_factor": [1.5, 3.0, 7.0],
        },
    },
    "gemma2": GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 3000.0, "factor": 2.0},
        },
    },
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "intermediate_size": 40,
        "block_multiple_of": 4,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 400.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        },
    },
}

CHECKPOINTS = [
    Checkpoint(
        name="llama",
        config={
            "model_type": "llama",
            "hidden_size": 40,
            "intermediate_size": 72,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-3,
            "tie_word_embeddings": True,
            "eos_token_id": END_OF_TEXT,
            # Wavelengths are 6, 22, 75, 262 and 906; the bands meet at 16 and 64.
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        dtype=torch.float32,
        end_tokens=[END_OF_TEXT, END_OF_TURN],
    ),
    Checkpoint(
        name="llama-bias",
        config={
            "model_type": "llama",
            "hidden_size": 36,
            "intermediate_size": 52,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 2000.0, "factor": 2.5},
        },
        dtype=torch.float16,
        transformers_4_spelling=True,
    ),
    Checkpoint(
        name="mistral",
        config={
            "model_type": "mistral",
            "hidden_size": 44,
            "intermediate_size": 70,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "rms_norm_eps": 1e-5,
            "sliding_window": 9,
            "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
        },
        dtype=torch.bfloat16,
        max_shard_size="45KB",
        template_in_own_file=True,
    ),
    Checkpoint(
        name="qwen2",
        config={
            "model_type": "qwen2",
            "vocab_size": 320,
            "num_hidden_layers": 3,
            "hidden_size": 42,
            "intermediate_size": 60,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 7,
            "max_window_layers": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 1024,
            },
        },
        dtype=torch.float32,
        transformers_4_spelling=True,
    ),
    Checkpoint(
        name="qwen3",
        config={
            "model_type": "qwen3",
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "use_sliding_window": True,
            "sliding_window": 11,
            # No value of max_window_layers gives this order.
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 5000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
                "beta_fast": 12.0,
                "beta_slow": 2.0,
                "truncate": False,
            },
        },
        dtype=torch.bfloat16,
        template=ELABORATE_TEMPLATE,
        template_in_own_file=True,
    ),
    Checkpoint(
        name="gpt2",
        config={
            "model_type": "gpt2",
            "hidden_size": 32,
            "n_inner": 48,
            "num_attention_heads": 4,
            "max_position_embeddings": 128,
            "layer_norm_epsilon": 1e-3,
        },
        dtype=torch.bfloat16,
    ),
    Checkpoint(
        name="gpt-neox",
        config={
            "model_type": "gpt_neox",
            "hidden_size": 36,
            "intermediate_size": 56,
            "num_attention_heads": 3,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 400.0,
                "partial_rotary_factor": 0.5,
            },
        },
        dtype=torch.float16,
    ),
    *(
        Checkpoint(name=name, config=SMALL_CONFIG | config, dtype=torch.bfloat16)
        for name, config in SMALL_FAMILIES.items()
    ),
    *(
        Checkpoint(name=name, config=SPARSE_CONFIG | config, dtype=torch.bfloat16)
        for name, config in SPARSE_FAMILIES.items()
    ),
]
