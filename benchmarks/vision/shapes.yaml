trainer:
  policy:
    model:
      path: HuggingFaceTB/SmolVLM-256M-Instruct
    optimizer_config:
      lr: 1.0e-5
      scheduler: linear
      num_warmup_steps: 3
  algorithm:
    policy_loss_type: rollout_is
    use_kl_loss: false
  train_batch_size: 8
  max_training_steps: 30
  eval_interval: 30
  ckpt_interval: 30

generator:
  n_samples_per_prompt: 8
  sampling_params:
    max_generate_length: 4
  inference_engine:
    engine_init_kwargs:
      # Half of the model's usual 512 pixels. An image is then 16 tokens, and the tower four times as fast.
      mm_processor_kwargs: {size: {longest_edge: 256}, max_image_size: {longest_edge: 256}}
