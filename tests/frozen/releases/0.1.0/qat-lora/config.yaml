format_version: 1
# A hub name, or a folder: a model's, an adapter's or an earlier run's.
model: input
# Where the results go. null: outputs/RECIPE for a recipe that makes a model, else nowhere.
output_dir: qat-lora
# Fixes the data order, the initial adapters, dropout and sampling.
seed: 0
# The type to compute in. auto takes the backend's fastest safe one.
dtype: fp32
# Let the model run Python code of its own.
trust_remote_code: false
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
  # Optimizer steps. When set it wins over train.epochs, and the data repeats as needed.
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

quant:
  # auto takes the backend's kernels where they pass their self-check.
  kernels: auto
  # w4a8 (or 8da4w), w4a16 (or 4w), w3a16, w2a16, w8a8, w8a16, q4_0, q8_0, fp8, nvfp4 or mxfp4.
  scheme: q4_0
  # Weights that share a scale. null: 32 up to 4 bits, and a whole row at 8.
  group_size: null
  # false gives each group of weights a zero point as well.
  symmetric: true
  # Other schemes for some layers, as in `down_proj=w8a16`. Of two patterns that match, the later wins.
  layers: []
  # The embedding and the head. auto: int8 under q4_0 and q8_0, else float.
  embedding: auto
  # The first codes: rtn rounds to nearest, calibrated fits them to data. auto calibrates where it can.
  init: auto
  # Tokens of data.train to calibrate on. null: 8192, or four for each input of the widest layer.
  calibration_tokens: 256
  # Keep the scales positive and in bf16, which is all that ExecuTorch's XNNPACK takes.
  positive_scales: false
  # Layers to leave in float: parts of names (`down_proj`, `layers.0`) or wildcard patterns.
  skip: []
  # Steps to train in float before quantization starts.
  start_step: 0
  # int8 takes the gradients of w4a8 and w8a8 layers in integers too: faster, unbiased, and noisier.
  backward: exact
  # Quantize each weight once a step. false saves a byte a weight, and quantizes it in every pass.
  keep_codes: true

lora:
  # The adapters' rank.
  rank: 2
  # An adapter is scaled by alpha / rank.
  alpha: 32.0
  # Dropout on the adapters' input.
  dropout: 0.0
  # Layers to adapt, named as in quant.skip. Empty: every linear layer but the head.
  targets: []
  # Learn each row's length apart from its direction (DoRA).
  dora: false
  # Keep the frozen weights in 4 bits (QLoRA).
  quantize_base: false
