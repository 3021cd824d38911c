# @package _global_
# The settings of SkyRL's own Verifiers script, which are also the GPU backend's defaults. Those that are SkyRL's
# defaults too are spelt out, so that backend=local rehearses the same run.
trainer:
  policy:
    model:
      path: Qwen/Qwen2.5-1.5B-Instruct
    optimizer_config:
      lr: 1.0e-6
  algorithm:
    advantage_estimator: grpo
    use_kl_loss: true
  epochs: 20
  max_training_steps: null
  eval_before_train: true
  eval_interval: 5
  train_batch_size: 128
  # Not in that script, whose 32 rows are too many when they are long. The rows count only if this is -1.
  max_tokens_per_microbatch: 8192
  micro_forward_batch_size_per_gpu: 32
  micro_train_batch_size_per_gpu: 32

generator:
  n_samples_per_prompt: 5
  sampling_params:
    max_generate_length: 1024
