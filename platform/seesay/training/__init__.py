"""Training: the job file, the loop on Ray Train and DeepSpeed, and checkpoints."""
