# @package _global_
# GRL's PPO run on Sokoban. docs/games.md maps its keys to these. The game's defaults are its settings.
defaults:
  - override /filter: std

env:
  id: sokoban

advantage:
  # GRL puts an episode's whole reward on its last token.
  turn_rewards: false

trainer:
  policy:
    model:
      path: Qwen/Qwen2.5-0.5B
    optimizer_config: &optimizer
      lr: 1.0e-6
      adam_betas: [0.9, 0.999]
      weight_decay: 0.01
      max_grad_norm: 1.0
      scheduler: constant_with_warmup
      num_warmup_steps: 0
  critic:
    optimizer_config:
      <<: *optimizer
      lr: 1.0e-5
  algorithm:
    advantage_estimator: gae
    gamma: 1.0
    lambd: 1.0
    value_clip: 0.5
    policy_loss_type: dual_clip
    eps_clip_low: 0.2
    eps_clip_high: 0.28
    clip_ratio_c: 3.0
    loss_reduction: token_mean
    use_entropy_loss: true
    entropy_loss_coef: 0.001
    use_kl_loss: false
    use_kl_in_reward: true
    kl_estimator_type: k1
    kl_loss_coef: 0.001
    kl_ctrl:
      type: fixed
  # SkyRL counts tasks where GRL counts episodes: 128 a step, and 32 an update.
  train_batch_size: 8
  policy_mini_batch_size: 2
  critic_mini_batch_size: 2
  max_tokens_per_microbatch: -1
  micro_train_batch_size_per_gpu: 4
  micro_forward_batch_size_per_gpu: 4
  gradient_checkpointing: true
  remove_microbatch_padding: false
  max_training_steps: 200
  eval_before_train: true
  eval_interval: 10

generator:
  n_samples_per_prompt: 16
  eval_n_samples_per_prompt: 1
  sampling_params:
    temperature: 1.0
    top_p: 1.0
    top_k: -1
    max_generate_length: 400
  inference_engine:
    gpu_memory_utilization: 0.5
    enforce_eager: true
    max_num_batched_tokens: 20000
    max_num_seqs: 1024
