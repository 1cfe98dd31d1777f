#!/usr/bin/env -S seesay train
# RAA-Net with its tracker, on generated 4×4 MNIST Dialog: 640 turns a step.
# The loss hardly moves for the first 2,000 steps, and then falls fast.
output: runs/mnist-4x4-raanet
data: data/mnist-4x4/train
prepare:
  task: mnist-dialog
  grid: 4
  train: 12000  # images, with three dialogs each
  val: 300
  test: 300
  features: ["patches,size=64,layer=2"]  # a row for each digit; later layers lose the digits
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
steps: 8000
batch_size: 64
