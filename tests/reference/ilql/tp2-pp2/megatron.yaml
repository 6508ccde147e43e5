name: megatron_gpt
trainer:
  devices: 2
model:
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  encoder_seq_length: 128
  max_position_embeddings: ${.encoder_seq_length}
  num_layers: 2
  hidden_size: 32
  ffn_hidden_size: 48
  num_attention_heads: 4
  kv_channels: null
  apply_query_key_layer_scaling: True
  layernorm_epsilon: 1e-03
  make_vocab_size_divisible_by: 8
  tokenizer:
    library: megatron
    type: GPT2BPETokenizer
    vocab_file: null
    merge_file: null
