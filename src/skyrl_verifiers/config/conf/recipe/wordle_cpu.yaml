# @package _global_
# Wordle with four letters. A tiny new model imitates the oracle's first three guesses, and RL teaches it to finish.
defaults: [tiny_model, _self_]

env:
  id: wordle
  args:
    word_length: 4
    # A letter and its mark are then one token, so the model need not learn to pair them.
    feedback: pairs
    # So small a model spells by letters, and knows no dictionary.
    only_real_words: false
    # Wins are rare at first, and this pays each guess for heeding the marks.
    clue_penalty: 0.1

scratch:
  num_layers: 2
  num_heads: 8

warm_start:
  steps: 600
  plays: 4
  max_turns: 3

local:
  pack_tokens: 512

advantage:
  turn_gamma: 0.3

trainer:
  policy:
    optimizer_config:
      lr: 8.0e-4
      adam_betas: [0.8, 0.98]
  algorithm:
    advantage_estimator: turn_grpo
    use_entropy_loss: true
    entropy_loss_coef: 0.002
  train_batch_size: 16
  policy_mini_batch_size: 8
  micro_train_batch_size_per_gpu: 64
  max_training_steps: 240
  eval_interval: 80
  ckpt_interval: 20

generator:
  n_samples_per_prompt: 8
  sampling_params:
    temperature: 1.0
    max_generate_length: 7
    # Nothing pays for an end token after a whole answer, so RL would lose it.
    stop: ["</answer>"]
