datasets:
  google/boolq:
    default:
      validation:
        - {passage: "Door {n} is red.", question: "is door {n} red", answer: true}
replies: ["True", "False"]
