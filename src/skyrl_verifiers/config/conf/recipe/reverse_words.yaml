# @package _global_
env:
  id: reverse-words

trainer:
  policy:
    optimizer_config:
      lr: 4.0e-5
      # At a constant rate, one late update can undo a quarter of the gain.
      scheduler: linear
      num_warmup_steps: 3
  algorithm:
    # Compares with the sampler's logprobs, which saves a forward pass.
    policy_loss_type: rollout_is
    use_kl_loss: false
  train_batch_size: 8
  max_training_steps: 30
  eval_interval: 15
  ckpt_interval: 30

generator:
  n_samples_per_prompt: 8
  sampling_params:
    max_generate_length: 8
