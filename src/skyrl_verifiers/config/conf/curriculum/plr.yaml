# @package _global_
curriculum:
  name: plr
