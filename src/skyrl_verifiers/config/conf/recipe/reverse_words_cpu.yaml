# @package _global_
# The quick start. With fewer tasks in a step, or fewer tokens in a reply, some runs settle for copying the input.
defaults: [reverse_words, _self_]

trainer:
  policy:
    optimizer_config:
      lr: 6.0e-5
      # Less momentum than usual, as the run is so short.
      adam_betas: [0.7, 0.99]
      num_warmup_steps: 1
  max_training_steps: 18
  eval_interval: 18
  ckpt_interval: 18
