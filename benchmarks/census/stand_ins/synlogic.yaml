needs: a clone of a repository, which holds its verifiers
stops_with: SynLogic repo not found
datasets:
  MiniMaxAI/SynLogic:
    easy:
      train: &rows [{prompt: "Solve puzzle {n}.", extra_info: {game_data_str: "{}"}, data_source: sudoku}]
      validation: *rows
