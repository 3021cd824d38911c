# @package _global_
curriculum:
  name: random
