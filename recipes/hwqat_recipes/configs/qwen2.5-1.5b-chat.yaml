# qat-lora: learn a chat data set in 4 bits on one small GPU. Set data.train to your own.
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: outputs/qwen2.5-1.5b
data:
  train: yahma/alpaca-cleaned
  max_seq_len: 1024
  packed: true
train:
  grad_accum: 4
  activation_checkpointing: true
