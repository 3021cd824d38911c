# @package _global_
curriculum:
  name: accel
