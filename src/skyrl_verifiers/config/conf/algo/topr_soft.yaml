# @package _global_
# One update a batch, in which a failure counts for less. At full weight, failures can undo more than they teach.
algo:
  name: topr
  topr_negative_weight: 0.3
