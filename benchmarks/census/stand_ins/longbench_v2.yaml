datasets:
  THUDM/LongBench-v2:
    default:
      train:
        - _id: "{n}"
          context: "Crate {n} is blue."
          question: "What colour is crate {n}?"
          choice_A: red
          choice_B: blue
          choice_C: green
          choice_D: white
          answer: B
          domain: Crates
          sub_domain: Colours
          difficulty: easy
          length: short
replies: ["(B)", "(C)"]
