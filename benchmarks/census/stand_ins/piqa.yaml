files:
  https://raw.githubusercontent.com/ybisk/ybisk.github.io/master/piqa/data/valid.jsonl:
    jsonl:
      - {goal: "Dry {n} cups.", sol1: "Use a towel.", sol2: "Use a puddle."}
  https://raw.githubusercontent.com/ybisk/ybisk.github.io/master/piqa/data/valid-labels.lst: {lines: ["0"]}
replies: ["A", "B"]
