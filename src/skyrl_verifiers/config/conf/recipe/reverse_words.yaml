# @package _global_
env:
  id: reverse-words

trainer:
  policy:
    optimizer_config:
      lr: 3.0e-5
      num_warmup_steps: 3
  algorithm:
    # Compares with the sampler's logprobs, which saves a forward pass.
    policy_loss_type: rollout_is
    use_kl_loss: false
  train_batch_size: 8
  max_training_steps: 30
  eval_interval: 10

generator:
  n_samples_per_prompt: 8
  sampling_params:
    max_generate_length: 8
