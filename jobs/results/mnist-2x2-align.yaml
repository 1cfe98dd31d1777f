#!/usr/bin/env -S seesay train
# The first stage of mnist-2x2-crossmod.yaml: the blocks alone, 160 turns a step.
output: runs/mnist-2x2-align
data: data/mnist-2x2/train
prepare: {task: mnist-dialog, grid: 2, train: 20000, val: 300, test: 300}
model:
  name: crossmod
  t5: google/flan-t5-small
  align: true
  queries: 2
  width: 64
  heads: 4
  feed_forward: 128
  groups: 1
  max_history_tokens: 32
  t5_history_turns: 0
dropout: 0
optimizer:
  learning_rate: 4.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 50
validation: {every: 500, dialogs: 200}
steps: 4000
batch_size: 16
checkpoint_every: 2000
