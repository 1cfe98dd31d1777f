#!/usr/bin/env -S seesay train
# RAA-Net on VisDial v1.0, discriminative, with the published settings: 320 turns a step.
# The paper gives no batch size or number of epochs: we take 32 dialogs, and 30 epochs.
# docs/papers.md has the overrides for v0.9, the generative decoder and each ablation.
# First: seesay prepare visdial --dialogs visdial_1.0_train.json --images COCO \
#            --features regions=FASTER_RCNN.h5 grid=vgg19 --out data/visdial-raanet/train
output: runs/raanet-visdial
data: data/visdial-raanet/train
model:
  name: raanet
  decoder: discriminative
  local_features: regions
  global_features: grid
  width: 512
  heads: 4
  head_width: 256
  word_width: 300
  glove: data/glove.6B.300d.txt  # null starts the words at random
  min_word_count: 5
  caption_words: 40
  question_words: 20
  answer_words: 20
  fusion_dropout: 0.5
dropout: 0.1
optimizer:
  learning_rate: 4.0e-4
  clip_norm: 1.0e+6  # the paper clips nothing
  decay: halving
  halve_every: 38530  # 10 epochs of 123,287 dialogs
steps: 115590
batch_size: 32
seed: 0
zero: 1
precision: fp32
checkpoint_every: 3853
