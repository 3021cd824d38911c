# @package _global_
filter:
  name: top_p
