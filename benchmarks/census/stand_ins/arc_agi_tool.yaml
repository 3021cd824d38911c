args: {data_path: grids}
files:
  grids/training/one.json: &task
    json:
      train: [{input: [[1]], output: [[2]]}]
      test: [{input: [[3]], output: [[4]]}, {input: [[3, 3]], output: [[4, 4]]}]
  grids/evaluation/one.json: *task
replies:
  - [{tool: submit_fn, arguments: {func_code: "def transform(grid):\n    return grid + 1"}}, "Done."]
  - "I do not know."
