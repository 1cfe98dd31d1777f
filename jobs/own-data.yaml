#!/usr/bin/env -S seesay train
# A start for your own dialogs, small enough for a CPU. docs/own-data.md says what to change.
output: runs/mine
data: data/mine/train
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 8
  width: 256
  heads: 4
  feed_forward: 1024
  groups: 1
dropout: 0.1
optimizer:
  learning_rate: 1.0e-3
  rate_factors: {t5: 0.3, t5.embedding: 0}
  betas: [0.9, 0.98]
  warmup_steps: 10
validation: {data: data/mine/val, every: 20, patience: 3}
steps: 200
batch_size: 8
checkpoint_every: 100
