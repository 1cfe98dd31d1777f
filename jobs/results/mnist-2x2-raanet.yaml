#!/usr/bin/env -S seesay train
# RAA-Net with its tracker, on 2×2 MNIST Dialog: 320 turns a step.
output: runs/mnist-2x2-raanet
data: data/mnist-2x2/train
prepare: {task: mnist-dialog, grid: 2, train: 20000, val: 300, test: 300}
model:
  name: raanet
  tracker: true
  global_features: null
  round_embedding: true
  width: 64
  word_width: 64
  heads: 4
  head_width: 16
dropout: 0
optimizer:
  learning_rate: 5.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 50
validation: {every: 1000, dialogs: 300}
steps: 3000
batch_size: 32
