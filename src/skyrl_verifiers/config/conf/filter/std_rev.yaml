# @package _global_
filter:
  name: std_rev
  ratio: 0.25
