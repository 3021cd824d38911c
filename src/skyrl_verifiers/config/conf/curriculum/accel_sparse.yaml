# @package _global_
# For when few groups have signal: those few are replayed often, and their mutants stay close to them.
curriculum:
  name: accel
  replay_prob: 0.8
  temperature: 0.5
  num_edits: 1
