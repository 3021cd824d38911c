# @package _global_
# Sokoban for a pretrained model, with no critic and no reference model.
env:
  id: sokoban

trainer:
  policy:
    optimizer_config:
      lr: 1.0e-6
  algorithm:
    advantage_estimator: grpo
    eps_clip_low: 0.2
    eps_clip_high: 0.28
    use_kl_loss: false
  train_batch_size: 8
  policy_mini_batch_size: 2
  micro_train_batch_size_per_gpu: 4
  micro_forward_batch_size_per_gpu: 4
  max_training_steps: 200
  eval_interval: 25

generator:
  n_samples_per_prompt: 16
  sampling_params:
    max_generate_length: 400
