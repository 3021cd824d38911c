# @package _global_
defaults:
  - /recipe/original@_global_
  - _self_

backend: gpu

data:
  dataloader:
    # The tasks are already in memory.
    num_workers: 0

rollout:
  # A whole batch at once, or the engines would idle.
  max_concurrent: 1024
