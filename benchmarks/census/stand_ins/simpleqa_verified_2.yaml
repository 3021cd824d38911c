datasets:
  codelion/SimpleQA-Verified:
    default:
      train:
        - {problem: "What colour is crate {n}?", answer: blue}
replies: ["The crate is painted blue.", "The crate is painted red."]
verdicts: ["A", "B"]
