replies:
  - "<think>\nFour different digits.\n</think>\n<guess>0123</guess>"
  - "I do not know."
