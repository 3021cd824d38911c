# @package _global_
# What the games' recipes for a CPU share: a tiny new model imitates the solver, and then trains by RL.
scratch:
  num_layers: 4
  hidden_size: 64
  num_heads: 4

warm_start:
  steps: 800
  batch_size: 30
  lr: 3.0e-3

local:
  # A tiny model's keys and values take 2 kB a token, so every episode can keep its own between turns.
  cache_tokens: 262144

trainer:
  policy:
    model:
      path: scratch
    optimizer_config:
      lr: 3.5e-4
      scheduler: linear
      num_warmup_steps: 3
  algorithm:
    # Compares with the sampler's logprobs, which saves a forward pass.
    policy_loss_type: rollout_is
    # Otherwise a move saved would count for as much as a board solved.
    grpo_norm_by_std: false
    use_kl_loss: false
  train_batch_size: 64
  micro_train_batch_size_per_gpu: 4
  gradient_checkpointing: false
  max_training_steps: 18
  eval_interval: 18
  ckpt_interval: 6

generator:
  n_samples_per_prompt: 4
  sampling_params:
    temperature: 0.7
    max_generate_length: 9
