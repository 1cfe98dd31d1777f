#!/usr/bin/env -S seesay train
# RAA-Net on generated 4×4 MNIST Dialog: 320 turns a step, for 30 epochs.
# The paper has no results on it. This is its generative model and its schedule, with a round
# embedding, since "it" and "them" here mean what the very last turn picked out.
output: runs/raanet-mnist-dialog
data: data/mnist-dialog-raanet/train
prepare:
  task: mnist-dialog
  grid: 4
  train: 30000  # images, with three dialogs each
model:
  name: raanet
  decoder: generative
  local_features: patches
  global_features: grid
  width: 512
  heads: 4
  head_width: 256
  word_width: 300
  round_embedding: true
  fusion_dropout: 0.5
dropout: 0.1
optimizer:
  learning_rate: 4.0e-4
  decay: halving
  halve_every: 28130  # 10 epochs of 90,000 dialogs
steps: 84390
batch_size: 32
seed: 0
zero: 1
precision: fp32
checkpoint_every: 2813
