"""The dimensions of Qwen3-8B and of its DSpark block-7 draft, for runs on random weights."""

LAYER = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "dtype": "bfloat16",
}
TARGET = LAYER | {"num_hidden_layers": 36}
DSPARK = LAYER | {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 5,
    "block_size": 7,
    "markov_rank": 256,
    "mask_token_id": 151669,
    "target_layer_ids": [1, 9, 17, 25, 33],
}
