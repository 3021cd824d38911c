datasets:
  LMMs-Lab-Turtle/Vision-SR1-47K:
    default:
      train: [{problem: "What colour is square {n}?", images: "{image}", answer: white}]
