# @package _global_
backend: local

trainer:
  policy:
    model:
      path: HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer_config:
      lr: 1.0e-5
  algorithm:
    use_kl_loss: false
  train_batch_size: 8
  max_training_steps: 50
  eval_interval: 25

generator:
  n_samples_per_prompt: 8
  sampling_params:
    max_generate_length: 256
