"""The dimensions of Qwen3.8-27B and of its DSpark block-7 draft, for runs on random weights."""

LAYER = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "dtype": "bfloat16",
}
TARGET = LAYER | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
NVFP4 = TARGET | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
DSPARK = LAYER | {
    "model_type": "qwen3",
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "block_size": 7,
    "markov_rank": 256,
    "mask_token_id": 248070,
    "target_layer_ids": [5, 19, 33, 47, 61],
}
