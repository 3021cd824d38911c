datasets:
  allenai/winogrande:
    winogrande_xl:
      validation:
        - {sentence: "Boat {n} floats on the _ all day.", option1: lake, option2: road, answer: "1"}
replies: ["A", "B"]
