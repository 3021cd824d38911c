# @package _global_
# RL alone teaches a new model, with random weights, to follow the hints. It takes minutes on one core.
env:
  id: guess-number

scratch:
  num_layers: 1
  hidden_size: 64
  num_heads: 8

local:
  pack_tokens: 512

advantage:
  # A guess is mostly paid for at once, and what follows it is mostly luck.
  turn_gamma: 0.5

trainer:
  policy:
    model:
      path: scratch
    optimizer_config:
      lr: 3.0e-3
      adam_betas: [0.5, 0.95]
      scheduler: linear
      num_warmup_steps: 3
  algorithm:
    advantage_estimator: turn_grpo
    grpo_norm_by_std: false
    # The plain policy gradient. PPO's clip would slow a new model down.
    policy_loss_type: reinforce
    # Without it the model settles on the first digit that it finds.
    use_entropy_loss: true
    entropy_loss_coef: 0.07
    use_kl_loss: false
  train_batch_size: 32
  policy_mini_batch_size: 16
  update_epochs_per_batch: 2
  micro_train_batch_size_per_gpu: 64
  micro_forward_batch_size_per_gpu: 64
  gradient_checkpointing: false
  max_training_steps: 180
  eval_interval: 60
  ckpt_interval: 30

generator:
  n_samples_per_prompt: 4
  sampling_params:
    # A digit is one token, and a new model does not know how to end a reply.
    max_generate_length: 1
