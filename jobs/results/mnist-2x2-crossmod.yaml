#!/usr/bin/env -S seesay train
# Cross-modulation on 2×2 MNIST Dialog, 40 turns a step.
output: runs/mnist-2x2-crossmod
data: data/mnist-2x2/train
prepare: {task: mnist-dialog, grid: 2, train: 20000, val: 300, test: 300}
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 2
  width: 64
  heads: 4
  feed_forward: 128
  groups: 1
  max_history_tokens: 32
  t5_history_turns: 0
dropout: 0
align:  # the blocks alone, without running T5: 160 turns a step
  steps: 4000
  batch_size: 16
  optimizer: {learning_rate: 4.0e-3, betas: [0.9, 0.98], warmup_steps: 50}
optimizer:
  learning_rate: 1.0e-4
  rate_factors: {t5: 5, t5.embedding: 0, t5.head: 0, to_t5: 10}
  betas: [0.9, 0.98]
  warmup_steps: 10
steps: 120
batch_size: 4
checkpoint_every: 2000
