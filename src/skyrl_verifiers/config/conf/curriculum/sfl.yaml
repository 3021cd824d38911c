# @package _global_
curriculum:
  name: sfl
