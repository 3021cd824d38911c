# @package _global_
# A rehearsal: a model this small learns to guess real words, not to win.
defaults: [tiny_model, _self_]

env:
  id: wordle

warm_start:
  steps: 400
  batch_size: 8

trainer:
  train_batch_size: 16
  max_training_steps: 10

generator:
  sampling_params:
    max_generate_length: 10
