#!/usr/bin/env -S seesay train
# Cross-modulation with Flan-T5-small on generated MNIST Dialog: 40 turns a step.
# The first line lets `ray job submit jobs/train.yaml` run this file.
output: runs/train
data: runs/data/mnist-2x2/train
prepare:
  task: mnist-dialog
  grid: 2
  train: 12000  # images, with three dialogs each
  val: 200
  test: 200
  features: ["patches,size=32,layer=2"]  # a row for each digit; later layers lose the digits
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 2
  width: 64
  heads: 4
  feed_forward: 128
  groups: 1
  max_history_tokens: 32  # about three turns
  t5_history_turns: 0  # only the blocks read the history
dropout: 0
align:  # the blocks alone, without running T5: 160 turns a step
  steps: 1600
  batch_size: 16
  optimizer: {learning_rate: 4.0e-3, betas: [0.9, 0.98], warmup_steps: 50}
optimizer:
  learning_rate: 1.0e-4
  rate_factors: {t5: 5, t5.embedding: 0, t5.head: 0, to_t5: 10}
  betas: [0.9, 0.98]
  warmup_steps: 10
steps: 100
batch_size: 4
seed: 0
workers: null  # one for each GPU, or one if there is none
zero: 1
precision: fp32
checkpoint_every: 400
