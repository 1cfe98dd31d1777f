# RAA-Net, small enough to learn 2×2 MNIST Dialog in a minute of CPU: 320 turns a step.
output: runs/demo/raanet
data: runs/demo/data/train
model:
  name: raanet
  width: 64
  word_width: 32
  heads: 4
  head_width: 16
  round_embedding: true
dropout: 0
optimizer:
  learning_rate: 4.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 50
steps: 2000
batch_size: 32
zero: 2
checkpoint_every: 500
