# It finds its configs with `get_dataset_config_names`, and reads them with `streaming=True`.
datasets:
  tasksource/bigbench:
    sums:
      train:
        - inputs: "What is {n} minus {n}?"
          targets: [zero]
          multiple_choice_targets: [one, zero]
          multiple_choice_scores: [0, 1]
replies: [B, A]
