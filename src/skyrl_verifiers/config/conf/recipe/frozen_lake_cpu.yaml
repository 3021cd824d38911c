# @package _global_
defaults: [tiny_model, _self_]

env:
  id: frozen-lake

warm_start:
  steps: 400
  max_turns: 1

trainer:
  max_training_steps: 6
