# Cross-modulation, small enough for five minutes of CPU: 40 turns a step.
output: runs/demo/crossmod
data: runs/demo/data/train
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 2
  width: 128
  heads: 4
  feed_forward: 256
  groups: 1
  t5_history_turns: 0  # only the blocks read the history, which leaves T5 a quarter of the tokens
dropout: 0
optimizer:
  learning_rate: 1.0e-3
  rate_factors: {t5: 0}  # in so short a run, a frozen T5 learns more
  betas: [0.9, 0.98]
  warmup_steps: 20
steps: 400
batch_size: 4
