#!/usr/bin/env -S seesay train
# Tiny cross-modulation blocks on a few generated dialogs: 20 turns a step.
# It shows in about a minute that a machine or a cluster can train.
output: runs/smoke
prepare:  # into OUTPUT/data
  task: mnist-dialog
  grid: 2
  train: 32
  val: 8
  test: 8
  features: ["patches,size=32,layer=2"]
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 2
  width: 32
  heads: 2
  feed_forward: 64
  groups: 1
  t5_history_turns: 1
dropout: 0.1
optimizer:
  learning_rate: 3.0e-4  # low enough that rounding does not make two runs drift apart
  epsilon: 1.0e-6
  rate_factors: {t5: 0}  # Flan-T5 stays frozen
  warmup_steps: 2
steps: 12
batch_size: 2
seed: 0
workers: 1
zero: 2
precision: fp32
checkpoint_every: 5
