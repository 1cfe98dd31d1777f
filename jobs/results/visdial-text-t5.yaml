#!/usr/bin/env -S seesay train
# Flan-T5-small on VisDial's text, with no pictures: 40 turns a step.
output: runs/visdial-text-t5
data: data/visdial-text/train
prepare: {task: jsonl, dialogs: data/visdial-text/train.jsonl, text_only: true}
model:
  name: crossmod
  t5: google/flan-t5-small
  reads: text
  t5_history_turns: 2
dropout: 0
optimizer:
  learning_rate: 5.0e-4
  rate_factors: {t5.embedding: 0}
  betas: [0.9, 0.98]
  warmup_steps: 20
steps: 250
batch_size: 4
checkpoint_every: 125
