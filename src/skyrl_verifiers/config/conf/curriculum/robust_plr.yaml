# @package _global_
curriculum:
  name: robust_plr
  train_on_new: false
  # Each batch that is not a replay costs rollouts and gives no update.
  replay_prob: 0.8
