# Some of its real tasks hold an image, and so does every other row here.
datasets:
  cais/hle:
    default:
      test:
        - {id: "{n}", question: "What is {n} minus {n}?", image: "", answer: "0"}
        - {id: "{n}", question: "What does picture {n} show?", image: "data:image/png;base64,AAAA", answer: nothing}
