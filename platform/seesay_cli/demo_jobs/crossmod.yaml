# The blocks learn alone, and then Flan-T5 learns to read them, at 40 turns a step.
output: runs/demo/crossmod
data: runs/demo/data/train
model:
  name: crossmod
  t5: google/flan-t5-small
  queries: 2
  width: 64
  heads: 4
  feed_forward: 128
  groups: 1
  max_history_tokens: 32  # about three turns
  t5_history_turns: 0  # only the blocks read the history, which leaves T5 a quarter of the tokens
dropout: 0
align:  # the blocks alone, without running T5: 160 turns a step
  steps: 1200
  batch_size: 16
  optimizer: {learning_rate: 4.0e-3, betas: [0.9, 0.98], warmup_steps: 50}
optimizer:
  learning_rate: 1.0e-4
  rate_factors: {t5: 5, t5.embedding: 0, t5.head: 0, to_t5: 10}
  betas: [0.9, 0.98]
  warmup_steps: 10
steps: 80
batch_size: 4
checkpoint_every: 2000
