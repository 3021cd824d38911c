# @package _global_
# It chooses the advantage, and leaves the loss as it is.
algo:
  name: turn_grpo
