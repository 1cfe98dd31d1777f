#!/usr/bin/env -S seesay train
# Fine-tunes crossmod-visdial.yaml's model on dense annotations, which raises NDCG and lowers MRR:
# 16 turns a step, with 100 options each, for 3 epochs. These settings are ours, and not tuned.
# First: seesay prepare visdial --dialogs visdial_1.0_train.json --images COCO \
#            --dense visdial_1.0_train_dense_sample.json --out data/visdial/train
output: runs/crossmod-visdial-dense
data: data/visdial/train
start_from: runs/crossmod-visdial/model
model:
  name: crossmod
  t5: google/flan-t5-base
  feature: patches
  objective: relevance
  order: history-utterance
  structure: masked
  queries: 32
  width: 768
  heads: 12
  feed_forward: 2560
  groups: 6
dropout: 0.1
optimizer:
  learning_rate: 2.0e-5
  warmup_steps: 20
  betas: [0.9, 0.98]
  weight_decay: 0.05
  decay: linear
steps: 375  # for 2,000 annotated dialogs
batch_size: 16
seed: 0
zero: 1
precision: bf16
checkpoint_every: 125
