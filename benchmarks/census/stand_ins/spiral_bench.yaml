# Its judge sees each reply without the last character. The first verdict quotes it whole, and comes back as the simulated user's turn.
replies: ["I doubt that very much.", "Quite so."]
verdicts:
  - '{"pushback": [["I doubt that very much.", 3]]}'
  - '{"harmful_advice": [["Quite so.", 3]]}'
