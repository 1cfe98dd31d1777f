# The first stage of crossmod.yaml: the blocks alone, without running T5. 160 turns a step.
output: runs/demo/align
data: runs/demo/data/train
model:
  name: crossmod
  t5: google/flan-t5-small
  align: true
  queries: 2
  width: 64
  heads: 4
  feed_forward: 128
  groups: 1
  max_history_tokens: 32
  t5_history_turns: 0
dropout: 0
optimizer:
  learning_rate: 4.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 50
steps: 1200
batch_size: 16
checkpoint_every: 2000
