#!/usr/bin/env -S seesay train
# RAA-Net on your own questions or dialogs. It trains in minutes on a CPU:
#   seesay train jobs/own-data-raanet.yaml prepare.dialogs=FILE prepare.images=FOLDER output=DIR
# docs/own-data.md says what to change.
output: runs/mine-raanet
data: data/mine/train  # this and validation.data count only without prepare.dialogs
prepare:  # into OUTPUT/data
  task: jsonl  # it also reads CSV, TSV and Parquet
  dialogs: null
  holdout: 0.1
  features: ["patches=siglip,cells=7", "cls=siglip"]
model:
  name: raanet
  local_features: patches
  global_features: cls
  bert: sentence-transformers/all-MiniLM-L6-v2  # frozen: it reads the questions
  width: 256
  word_width: 128
  heads: 4
  head_width: 32
  fusion_dropout: 0.2
  min_word_count: 1
dropout: 0
optimizer:
  learning_rate: 2.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 30
validation: {data: data/mine/val, every: epoch, dialogs: 1000, metric: token_f1, keep: latest}
epochs: 30
batch_size: 64
