# @package _global_
# For the default model, which is small enough to learn a short answer in minutes.
defaults: [table, _self_]

trainer:
  policy:
    optimizer_config:
      lr: 3.0e-5
      scheduler: linear
      num_warmup_steps: 3
  algorithm:
    policy_loss_type: rollout_is
    use_kl_loss: false
  train_batch_size: 12
  max_training_steps: 30
  eval_interval: 30
  ckpt_interval: 30

generator:
  n_samples_per_prompt: 12
  sampling_params:
    max_generate_length: 16
