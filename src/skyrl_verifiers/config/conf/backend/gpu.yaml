# @package _global_
defaults:
  - /recipe/original@_global_
  - _self_

backend: gpu

data:
  dataloader:
    # The tasks are already in memory.
    num_workers: 0
