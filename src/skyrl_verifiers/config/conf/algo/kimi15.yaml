# @package _global_
algo:
  name: kimi15

trainer:
  # With one update a batch, all six losses have the same gradient.
  update_epochs_per_batch: 2
