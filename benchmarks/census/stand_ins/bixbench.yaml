# It shuffles the options, so the replies give an option's text and not its letter.
datasets:
  futurehouse/BixBench:
    default:
      train:
        - uuid: "sample-{n}"
          questions:
            - {id: q1, question: "What does ice cube {n} melt into?", ideal_answer: Water, distractor_1: Sand}
replies: [Water, Sand]
