datasets:
  cais/wmdp:
    wmdp-bio:
      test:
        - {question: "What colour is leaf {n}?", choices: [red, green, blue, white], answer: 1}
    wmdp-chem:
      test:
        - {question: "What colour is bottle {n}?", choices: [red, green, blue, white], answer: 1}
    wmdp-cyber:
      test:
        - {question: "What colour is cable {n}?", choices: [red, green, blue, white], answer: 1}
replies: ["My choice is B, green.", "My choice is C, blue."]
verdicts: ["A", "B"]
