images: true
datasets:
  LMMs-Lab-Turtle/Vision-SR1-47K:
    default:
      train: [{problem: "What colour is square {n}?", images: "{image}", answer: white}]
replies:
  - "<description>A white square.</description><think>It is white.</think>\\boxed{white}"
  - "<description>A square.</description><think>It is dark.</think>\\boxed{black}"
