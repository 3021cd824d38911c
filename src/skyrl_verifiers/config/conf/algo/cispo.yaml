# @package _global_
algo:
  name: cispo

trainer:
  # With one update a batch, all six losses have the same gradient.
  update_epochs_per_batch: 2
  algorithm:
    cispo:
      cispo_eps_clip_low: 0.1
      cispo_eps_clip_high: 0.1
