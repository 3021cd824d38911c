# @package _global_
defaults: [sokoban_grpo, _self_]

env:
  id: wordle

trainer:
  # Few games are won at first, so a step needs more of them to find a difference.
  train_batch_size: 32
  policy_mini_batch_size: 8
  max_training_steps: 100
