#!/usr/bin/env -S seesay train
# Cross-modulation on COMET, with the published settings: about 66 turns a step, for 20 epochs.
# First: seesay prepare comet --dialogs mem_dials_train.json --graphs GRAPHS... --images COCO \
#            --out data/comet/train
output: runs/crossmod-comet
data: data/comet/train
model:
  name: crossmod
  t5: google/flan-t5-base
  feature: cls
  protocol: joint
  hierarchy: day
  pointer: false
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
steps: 10700  # for 8,000 dialogs
batch_size: 15
seed: 0
zero: 1
precision: bf16
checkpoint_every: 1000
