# @package _global_
defaults: [sokoban_grpo]
