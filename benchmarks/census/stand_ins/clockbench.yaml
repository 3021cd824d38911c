images: true
datasets:
  nmayorga7/clockbench:
    default:
      train:
        - {id: "{#}", image: "{image file}", question_time: "What does clock {n} show?", question_shift: "And later?",
           question_angle: "And turned?", question_zone: "And abroad?"}
