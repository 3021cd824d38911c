# @package _global_
filter:
  name: none
