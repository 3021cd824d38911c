datasets:
  allenai/ai2_arc:
    ARC-Challenge:
      test:
        - {question: "What is {n} minus {n}?", choices: {text: [one, zero], label: [A, B]}, answerKey: B}
replies: ['\boxed{B}', '\boxed{A}']
