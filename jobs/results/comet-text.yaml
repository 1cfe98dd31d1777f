#!/usr/bin/env -S seesay train
# Flan-T5-small on COMET's text, with no albums: about 10 turns a step, for 3 epochs.
output: runs/comet-text
data: data/comet-text/train
prepare: {task: comet, dialogs: data/comet-text/train.json, text_only: true}
model:
  name: crossmod
  t5: google/flan-t5-small
  reads: text
  protocol: official
  t5_history_turns: 2
dropout: 0
optimizer:
  learning_rate: 1.0e-3
  rate_factors: {t5.embedding: 0}
  betas: [0.9, 0.98]
  warmup_steps: 20
steps: 420
batch_size: 2
checkpoint_every: 140
