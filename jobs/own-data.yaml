#!/usr/bin/env -S seesay train
# Cross-modulation on your own questions or dialogs, small enough for a CPU:
#   seesay train jobs/own-data.yaml prepare.dialogs=FILE prepare.images=FOLDER output=DIR
# docs/own-data.md says what to change.
output: runs/mine
data: data/mine/train  # this and validation.data count only without prepare.dialogs
prepare:  # into OUTPUT/data
  task: jsonl  # it also reads CSV, TSV and Parquet
  dialogs: null
  holdout: 0.1
  features: ["patches=siglip,cells=7"]
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 4
  width: 192
  heads: 4
  feed_forward: 512
  groups: 1
  t5_history_turns: 1  # the blocks read them all
dropout: 0
align:  # the blocks alone, which is twenty times as fast
  epochs: 20
  optimizer: {learning_rate: 1.5e-3, betas: [0.9, 0.98], warmup_steps: 30}
optimizer:
  learning_rate: 2.0e-4
  rate_factors: {t5: 5, t5.embedding: 0, t5.head: 0, to_t5: 5}
  betas: [0.9, 0.98]
  warmup_steps: 10
validation: {data: data/mine/val, every: epoch, dialogs: 1000, metric: token_f1, keep: latest}
epochs: 6
batch_size: 32
