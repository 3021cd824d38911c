# Where we differ from SkyRL's defaults on every backend. Derived keys are left out on purpose: see derive.py.
defaults:
  - _self_
  - backend: local
  - algo: none
  - filter: none
  - curriculum: random
  - recipe: null

trainer:
  logger: console
  project_name: verifiers
  resume_mode: none
  max_prompt_length: 8192
  max_ckpts_to_keep: 2
  # The run folder's rollouts/ holds the same, and more.
  dump_eval_results: false
  print_example_interval: -1
