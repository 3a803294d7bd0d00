# qat: Llama-2-7B on Alpaca, for --nproc-per-node 8. The model needs Meta's licence and `hf auth login`.
model: meta-llama/Llama-2-7b-hf
output_dir: outputs/llama2-7b
data:
  train: tatsu-lab/alpaca
  max_seq_len: 2048
  packed: true
quant:
  scheme: w4a8
  group_size: 128
train:
  batch_size: 2
  clip_grad_norm: 1.0
  activation_checkpointing: true
optimizer:
  lr: 2e-5
