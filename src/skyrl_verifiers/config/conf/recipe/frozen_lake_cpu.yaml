# @package _global_
defaults: [sokoban_cpu, _self_]

env:
  id: frozen-lake

warm_start:
  steps: 400

trainer:
  max_training_steps: 6
