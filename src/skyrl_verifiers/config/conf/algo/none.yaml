# @package _global_
# The loss is SkyRL's trainer.algorithm.policy_loss_type.
algo:
  name: none
