#!/usr/bin/env -S seesay train
# LoRA on a pretrained vision-language model, with your own questions or dialogs:
#   seesay train jobs/own-data-vlm.yaml prepare.dialogs=FILE prepare.images=FOLDER output=DIR
# docs/pretrained.md says what to change.
output: runs/mine
data: data/mine/train  # this and validation.data count only without prepare.dialogs
prepare:  # into OUTPUT/data, with the features of the model's own vision tower
  task: jsonl  # it also reads CSV, TSV and Parquet
  dialogs: null
  holdout: 0.1
model:
  name: vlm
  base: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 32}
optimizer: {learning_rate: 7.0e-4, betas: [0.9, 0.98], warmup_steps: 20}
validation: {data: data/mine/val, every: epoch, dialogs: 1000, metric: token_f1, keep: latest}
epochs: 6
batch_size: 32
per_picture: 16
precision: auto
