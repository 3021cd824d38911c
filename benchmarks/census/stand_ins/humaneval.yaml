# Its scorer may drop a reply's code up to the first indented line, so the replies open with a spare block.
datasets:
  openai/openai_humaneval:
    default:
      test:
        - task_id: "same/{n}"
          prompt: "def same(x):\n    \"\"\"Give x back, so that same({n}) is {n}.\"\"\"\n"
          canonical_solution: "    return x\n"
          test: "def check(candidate):\n    assert candidate({n}) == {n}\n"
          entry_point: same
replies:
  - "```python\nif True:\n    pass\ndef same(x): return x\n```"
  - "```python\nif True:\n    pass\ndef same(x): return None\n```"
