# @package _global_
algo:
  name: ppo
  dual_clip_loss: true

trainer:
  # With one update a batch, all six losses have the same gradient.
  update_epochs_per_batch: 2
  algorithm:
    eps_clip_low: 0.2
    eps_clip_high: 0.2
    # ROLL's is 1 + 2 x pg_clip.
    clip_ratio_c: 1.4
