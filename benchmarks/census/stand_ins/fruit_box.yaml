datasets:
  djdumpling/fruit-box-minimal-area:
    default:
      train:
        - episode_id: "seed{n}"
          step: 1
          reward: 2
          action: {r1: 0, c1: 0, r2: 0, c2: 1}
          grid:
            - &row [1, 9, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7]
            - *row
            - *row
            - *row
            - *row
            - *row
            - *row
            - *row
            - *row
            - [7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, "{#}"]
replies:
  - ['{"action": {"r1": 0, "c1": 0, "r2": 0, "c2": 1}}', '{"action": {"r1": -1, "c1": -1, "r2": -1, "c2": -1}}']
  - '{"action": {"r1": -1, "c1": -1, "r2": -1, "c2": -1}}'
