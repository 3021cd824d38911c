datasets:
  truthful_qa:
    multiple_choice:
      validation:
        - {question: "What is {n}?", mc1_targets: {choices: [a number, a colour], labels: [1, 0]}}
replies: ['\boxed{A}', '\boxed{B}']
