# @package _global_
env:
  id: table

trainer:
  # A table may have a hundred rows or a million, so the length of a run is not given in epochs.
  max_training_steps: 100
  eval_interval: 25
