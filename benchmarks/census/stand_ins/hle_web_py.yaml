# Some of its real tasks hold an image, and so does every other row here.
images: true
datasets:
  cais/hle:
    default:
      test:
        - {id: "{n}", question: "What is {n} minus {n}?", image: "", answer: "0"}
        - {id: "{n}", question: "What does picture {n} show?", image: "{image url}", answer: nothing}
verdicts: ["correct: yes", "correct: no"]
