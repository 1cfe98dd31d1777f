# RAA-Net with its tracker, which learns 2×2 MNIST Dialog in a minute of CPU: 320 turns a step.
output: runs/demo/raanet
data: runs/demo/data/train
model:
  name: raanet
  tracker: true
  global_features: null
  round_embedding: true
  width: 64
  word_width: 64
  heads: 4
  head_width: 16
dropout: 0
optimizer:
  learning_rate: 5.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 50
steps: 1200
batch_size: 32
zero: 2
checkpoint_every: 500
