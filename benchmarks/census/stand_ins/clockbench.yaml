images: true
datasets:
  nmayorga7/clockbench:
    default:
      train:
        - {id: "{#}", image: "{image file}", question_time: "What does clock {n} show?", question_shift: "And later?",
           question_angle: "And turned?", question_zone: "And abroad?", target_time: {valid: true, hours: 3, minutes: 15, seconds: 0}}
replies:
  - '{"valid": true, "hours": 3, "minutes": 15, "seconds": 0}'
  - '{"valid": true, "hours": 9, "minutes": 45, "seconds": 0}'
