# @package _global_
filter:
  name: std
  ratio: 0.5
