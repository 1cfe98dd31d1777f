#!/usr/bin/env -S seesay train
# Cross-modulation on MNIST Dialog, with the published settings: 60 turns a step, for 20 epochs.
# docs/results.md has a far cheaper way: early ViT layers, and a first stage without T5.
# The data is generated. For the original, use `prepare: {task: mnist-dialog-published, folder: DIR}`.
output: runs/crossmod-mnist-dialog
data: data/mnist-dialog/train
prepare:
  task: mnist-dialog
  grid: 4
  train: 30000  # images, with three dialogs each
  features: ["patches,size=224"]  # the last layer of ViT-base
model:
  name: crossmod
  t5: google/flan-t5-base
  feature: patches
  order: history-utterance
  structure: masked
  queries: 32
  width: 768
  heads: 12
  feed_forward: 2560
  groups: 6
dropout: 0.1
optimizer:
  learning_rate: 1.0e-3
  warmup_from: 1.0e-4
  warmup_steps: 2000
  betas: [0.9, 0.98]
  weight_decay: 0.05
  decay: linear
steps: 300000
batch_size: 6
seed: 0
zero: 1
precision: bf16
checkpoint_every: 5000
