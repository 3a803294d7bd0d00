format_version: 1
# A hub name, or a folder: a model's, an adapter's or an earlier run's.
model: input
# The hub revision of `model`: a branch, a tag or a commit. null: main.
revision: null
# The float model for a `model` that is an adapter, in place of the one that it names.
base: null
# Where the results go. null: outputs/RECIPE for a recipe that makes a model, else nowhere.
output_dir: qat-lora
# Fixes the data order, the initial adapters, dropout and sampling.
seed: 0
# The type to compute in. auto takes the backend's fastest safe one.
dtype: fp32
# Let the model run Python code of its own.
trust_remote_code: false

quant:
  # auto takes the backend's kernels and matmul where they pass their self-check. reference takes none.
  kernels: auto
  # w4a8, w4a16, w6a16, w5a16, w3a16, w2a16, w8a8, w8a16, q4_0, q8_0, fp8, nvfp4, mxfp4, q4_1, q5_0, q5_1, iq4_nl, iq4_xs, q2_k, q3_k, q4_k, q5_k, q6_k, mlx2, mlx3, mlx4, mlx5, mlx6, mlx8, q3_k_m, q4_k_s, q4_k_m, q5_k_m. 8da4w is w4a8, and 4w is w4a16.
  scheme: mlx4
  # The most that the weight files may take, as in 90MB or 4.2GB. hwqat gives each layer its scheme.
  size: null
  # The same limit, in bits for each parameter.
  bits: null
  # Weights that share a scale. null: 32 up to 6 bits, a whole row at 8, and 64 for MLX's schemes.
  group_size: 32
  # false gives each group of weights a zero point as well.
  symmetric: true
  # Other schemes for some layers, as in `down_proj=w8a16`. Of two patterns that match, the later wins.
  layers: []
  # The embedding and the head. auto: quantized under llama.cpp's and MLX's schemes, else float.
  embedding: auto
  # The first codes: rtn rounds to nearest, calibrated fits them to data. auto calibrates where it can.
  init: auto
  # Tokens to calibrate on. null: 16384 (twice that with a budget), or 4 an input of the widest layer.
  calibration_tokens: 256
  # Keep the scales positive and in bf16, which is all that ExecuTorch's XNNPACK takes.
  positive_scales: false
  # Layers to leave in float: parts of names (`down_proj`, `layers.0`) or wildcard patterns.
  skip: []
  # Steps to train in float before quantization starts.
  start_step: 0
  # int8 takes the gradients of w4a8 and w8a8 layers in integers too: faster, unbiased, and noisier.
  backward: exact
  # scales keeps calibration's codes packed and fixed, and trains only scales, norms and biases.
  learn: weights
  # Quantize each weight once a step. false saves a byte a weight, and quantizes it in every pass.
  keep_codes: true
# The runtime. It sets the default scheme, and the run ends with its file.
target: mlx
# The most that the run may hold on each device, as in 6GB. null: what the device has.
max_memory: null
# Held-out rows that the model continues, before and after, for the report.
report_samples: 1
# Compile each block, where the backend can.
compile: false
# Send the metrics to tensorboard or wandb as well.
loggers: []

data:
  # Data to measure on: a file, a folder, a hub data set, `self`, or a list of these.
  eval: text.txt
  # What a row holds. auto goes by its columns.
  format: auto
  # Your names for the columns, where they are not the usual ones.
  columns:
    # The column that holds plain text.
    text: null
    # The column that holds a conversation.
    messages: null
    # The column that holds a system message.
    system: null
    # The column that holds a prompt.
    prompt: null
    # The column that holds the response to learn.
    response: null
    # The column that holds an Alpaca instruction.
    instruction: null
    # The column that holds its optional input.
    input: null
    # The column that holds its output.
    output: null
    # The column that holds the better response.
    chosen: null
    # The column that holds the worse response.
    rejected: null
    # The column that holds token ids.
    input_ids: null
    # The column that holds their unshifted labels.
    labels: null
    # The column that holds a row's image, or a list of them.
    images: null
  # Tokens in a row at most. null: blocks of 256 for .txt and `self`, up to 2048 for other rows.
  max_seq_len: 16
  # A system message for every conversation, in place of any that it has.
  system: null
  templates:
    # Text around each system message, with {content} in its place.
    system: null
    # The same for each of the user's turns.
    user: null
    # The same for each of the assistant's.
    assistant: null
  # Word Alpaca rows as Stanford Alpaca did, with its preamble and headings.
  alpaca_prompt: false
  # Count the user's turns as well as the assistant's.
  train_on_input: false
  # Where the images' relative paths start. null: the data file's folder, or else the working one.
  image_dir: null
  # Settings for the model's image processor, as in `do_image_splitting=false`.
  image_options: []
  # Measure on about this many tokens, spread evenly over the data. null: on all.
  max_eval_tokens: 32
  # Data to train on, given like data.eval. Without data.eval, up to a tenth of it is held out.
  train: text.txt
  # Fill each row with several samples, which do not attend to each other.
  packed: false
  # Take the rows in a new order each epoch.
  shuffle: true
  # Rows that the model writes for `self`. null: as many as train.steps reads, or else 128.
  self_rows: null

train:
  # Optimizer steps; they win over train.epochs, and data repeats. Calibrated 4-bit QAT on `self`: 8.
  steps: 4
  # Passes over the data.
  epochs: 1
  # End each epoch after at most so many steps.
  steps_per_epoch: null
  # Rows in a micro-batch, on each device.
  batch_size: 2
  # Micro-batches in a step.
  grad_accum: 1
  # Scale the gradients down to this norm.
  clip_grad_norm: null
  # Log the held-out loss every so many steps, and after the last.
  eval_every: null
  # Checkpoint every so many steps, and after the last. null: every 15 minutes. 0: only if stopped.
  save_every: 2
  # Checkpoints to keep. An old one goes only once the new one is whole.
  keep_last: 2
  # Keep fp32 weights under dtype=bf16. false trains in bf16 alone, with stochastic rounding.
  master_weights: true
  # Parts to train, named as in quant.skip, when there are no adapters. Empty: all but the towers.
  targets: []
  # Store so many of the teacher's likeliest tokens on disk, and train without it. null: keep it.
  teacher_top_k: null
  # Save memory by computing each block again in the backward pass.
  activation_checkpointing: false
  # Keep what the backward pass needs in host memory.
  activation_offloading: false

optimizer:
  # adamw, adam or sgd. The first two with -8bit, -4bit or -fp8 keep their state at that size.
  name: adamw
  # The peak learning rate. null: one that suits the recipe and its objective.
  lr: 0.003
  # Applied to every trained parameter.
  weight_decay: 0.0
  # Adam's decay rates.
  betas: [0.9, 0.999]
  # Adam's epsilon.
  eps: 1.0e-08
  # SGD's momentum.
  momentum: 0.0
  # How the learning rate falls to zero after the warm-up.
  schedule: cosine
  # Steps over which the learning rate rises. null: a twentieth of the run.
  warmup_steps: null
  # Use the fused step where the backend has one.
  fused: true
  # Update each parameter as soon as its gradient is ready, so that gradients are never all held.
  in_backward: false
  # Keep gradients and optimizer state in host memory, and step there.
  cpu_offload: false

sharding:
  # Copies of the model, each sharded over its share of the ranks (HSDP).
  replicas: 1
  # Keep each rank's shard of the weights, gradients and optimizer state in host memory.
  cpu_offload: false

profiler:
  # Write traces to profile/ in the output folder.
  enabled: false
  # Steps to pass over in each cycle.
  wait_steps: 1
  # Steps to trace and discard.
  warmup_steps: 1
  # Steps to record.
  active_steps: 2
  # Traces to take.
  cycles: 1
  # Record the shapes of each operator's inputs.
  record_shapes: false
  # Record allocations.
  profile_memory: false
  # Record Python stacks.
  with_stack: false
# labels learns the data, distill stays like the float model. auto: distill on `self`, else labels.
objective: auto

lora:
  # The adapters' rank.
  rank: 2
  # An adapter is scaled by alpha / rank.
  alpha: 32.0
  # Dropout on the adapters' input.
  dropout: 0.0
  # Layers to adapt, named as in quant.skip. Empty: every linear layer but the head and the towers'.
  targets: []
  # Learn each row's length apart from its direction (DoRA).
  dora: false
  # Keep the frozen weights in 4 bits (QLoRA).
  quantize_base: false
