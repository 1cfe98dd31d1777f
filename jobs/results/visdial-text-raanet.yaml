#!/usr/bin/env -S seesay train
# A small RAA-Net on VisDial's text, with no pictures and no GloVe: 160 turns a step.
output: runs/visdial-text-discriminative
data: data/visdial-text/train
prepare: {task: jsonl, dialogs: data/visdial-text/train.jsonl, text_only: true}
model:
  name: raanet
  decoder: discriminative
  reads: text
  width: 128
  word_width: 64
  heads: 4
  head_width: 32
  min_word_count: 3
  fusion_dropout: 0.3
dropout: 0.1
optimizer:
  learning_rate: 4.0e-3
  warmup_steps: 20
validation: {data: data/visdial-text/val, every: 110}
steps: 660  # 6 epochs
batch_size: 16
