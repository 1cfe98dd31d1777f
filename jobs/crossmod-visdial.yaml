#!/usr/bin/env -S seesay train
# Cross-modulation on VisDial v1.0, with the published settings: 60 turns a step, for 20 epochs.
# First: seesay prepare visdial --dialogs visdial_1.0_train.json --images COCO \
#            --out data/visdial/train
output: runs/crossmod-visdial
data: data/visdial/train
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
steps: 411000  # for 123,287 dialogs
batch_size: 6
seed: 0
zero: 1
precision: bf16
checkpoint_every: 5000
