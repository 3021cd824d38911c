# @package _global_
# The default boards, each in one reply of up to ten moves. An episode is then one short call, so a core plays enough of
# them for RL to add to the warm start.
defaults: [tiny_model, _self_]

env:
  id: sokoban
  args:
    max_turns: 1
    max_actions_per_turn: 10

warm_start:
  steps: 600

local:
  pack_tokens: 512

trainer:
  policy:
    optimizer_config:
      lr: 2.0e-4
  train_batch_size: 32
  micro_train_batch_size_per_gpu: 32
  max_training_steps: 64
  eval_interval: 64
  ckpt_interval: 16

generator:
  n_samples_per_prompt: 8
  sampling_params:
    temperature: 1.0
    max_generate_length: 14
