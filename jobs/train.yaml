#!/usr/bin/env -S seesay train
# Cross-modulation with Flan-T5-small on generated MNIST Dialog: 40 turns a step.
# The first line lets `ray job submit jobs/train.yaml` run this file.
output: runs/train
data: runs/data/mnist-dialog-2x2/train
prepare:
  task: mnist-dialog
  grid: 2
  train: 2000  # images, with three dialogs each
  val: 200
  test: 200
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 2
  width: 128
  heads: 4
  feed_forward: 256
  groups: 1
  t5_history_turns: 0
dropout: 0
optimizer:
  learning_rate: 1.0e-3
  rate_factors: {t5: 0}  # frozen, which learns more in so short a run
  betas: [0.9, 0.98]
  warmup_steps: 20
  decay: linear
steps: 400
batch_size: 4
seed: 0
workers: null  # one for each GPU, or one if there is none
zero: 1
precision: fp32
checkpoint_every: 100
