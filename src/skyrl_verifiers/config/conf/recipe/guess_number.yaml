# @package _global_
defaults: [sokoban_grpo, _self_]

env:
  id: guess-number
