# @package _global_
# Sokoban with its default rules. A tiny new model imitates the solver's first reply, and RL teaches it the later turns.
defaults:
  - tiny_model
  - override /algo: topr_soft
  - override /filter: std_half
  - _self_

env:
  id: sokoban
  args:
    num_train: 16384

warm_start:
  steps: 3000
  lr: 2.5e-3
  max_turns: 1

trainer:
  policy:
    optimizer_config:
      lr: 8.0e-4
      adam_betas: [0.9, 0.98]
  train_batch_size: 32
  micro_train_batch_size_per_gpu: 8
  max_training_steps: 360
  eval_interval: 90
  ckpt_interval: 30

generator:
  n_samples_per_prompt: 8
  sampling_params:
    # The warm start leaves the model sure of itself, even on a board that it cannot read.
    temperature: 1.6
