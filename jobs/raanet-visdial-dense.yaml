#!/usr/bin/env -S seesay train
# Fine-tunes raanet-visdial.yaml's model on dense annotations, which trades MRR for NDCG:
# 16 turns a step, with 100 options each, for 5 epochs. These settings are ours, and not tuned.
# First: seesay prepare visdial --dialogs visdial_1.0_train.json --images COCO \
#            --dense visdial_1.0_train_dense_sample.json \
#            --features regions=FASTER_RCNN.h5 grid=vgg19 --out data/visdial-raanet/train
output: runs/raanet-visdial-dense
data: data/visdial-raanet/train
start_from: runs/raanet-visdial/model
model:
  name: raanet
  decoder: discriminative
  objective: relevance
  local_features: regions
  global_features: grid
  width: 512
  heads: 4
  head_width: 256
  word_width: 300
  caption_words: 40
  question_words: 20
  answer_words: 20
  fusion_dropout: 0.5
dropout: 0.1
optimizer:
  learning_rate: 1.0e-4
  warmup_steps: 20
  decay: linear
steps: 625  # for 2,000 annotated dialogs
batch_size: 16
seed: 0
zero: 1
precision: fp32
checkpoint_every: 125
