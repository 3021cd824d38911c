# @package _global_
algo:
  name: topr

trainer:
  # With one update a batch, all six losses have the same gradient.
  update_epochs_per_batch: 2
