#!/usr/bin/env -S seesay train
# Do the edges matter? Every question refers to a photo that only its event, day or trip
# identifies. About 25 turns a step. Compare with `model.structure=none output=runs/no-edges`.
output: runs/edges
data: runs/data/groups/train
prepare:
  task: comet-generated
  train: 800  # albums
  val: 100
  test: 100
  memories: 20
  dialogs_per_album: 1
  groups_only: true
model:
  name: crossmod
  t5: google/flan-t5-small
  protocol: joint
  feature: cls
  hierarchy: trip
  structure: masked
  hops: 2
  queries: 1
  width: 128
  heads: 4
  feed_forward: 256
  groups: 1
  max_history_tokens: 0  # no question needs the earlier ones
dropout: 0
optimizer:
  learning_rate: 1.0e-3
  rate_factors: {t5: 0.5}
  betas: [0.9, 0.98]
  warmup_steps: 20
  decay: none
steps: 200
batch_size: 4
seed: 0
workers: 1
zero: 0
precision: fp32
checkpoint_every: 50
