datasets:
  nmayorga7/clockbench:
    default:
      train:
        - {id: "{#}", image: !!binary AAAA, question_time: "What does clock {n} show?", question_shift: "And later?",
           question_angle: "And turned?", question_zone: "And abroad?"}
