rows: 112  # It keeps 100 for evaluation.
files:
  https://raw.githubusercontent.com/Eyefyre/NYT-Connections-Answers/refs/heads/main/connections.json:
    json:
      - date: "day {n}"
        answers:
          - {group: COLOURS, level: 0, members: [RED, BLUE, GREEN, PINK]}
          - {group: TREES, level: 1, members: [OAK, ELM, FIR, YEW]}
          - {group: METALS, level: 2, members: [TIN, IRON, ZINC, GOLD]}
          - {group: BIRDS, level: 3, members: [OWL, HEN, CROW, SWAN]}
replies:
  - ["<guess>RED, BLUE, GREEN, PINK</guess>", "<guess>OAK, ELM, FIR, YEW</guess>", "<guess>TIN, IRON, ZINC, GOLD</guess>"]
  - "<guess>RED, OAK, TIN, OWL</guess>"
