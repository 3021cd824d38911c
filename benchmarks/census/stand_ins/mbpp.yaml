datasets:
  Muennighoff/mbpp:
    sanitized:
      test:
        - task_id: "{#}"
          prompt: "Write twice(x), which doubles a number such as {n}."
          test_imports: ["import math"]
          test_list: ["assert twice({n}) == 2 * {n}", "assert twice(3) == 6"]
replies:
  - "```python\ndef twice(x):\n    return 2 * x\n```"
  - "```python\ndef twice(x):\n    return -1\n```"
