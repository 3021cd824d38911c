datasets:
  badhanr/wikipedia_human_written_text:
    default:
      train:
        - {Title: "Footbridge {n}", Text: "Footbridge {n} crosses a stream."}
replies: ["The footbridge crosses a small stream.", "Wow, so dazzling!"]
verdicts:
  - '{"is_ai_generated": false, "reasoning": "It is plain."}'
  - '{"is_ai_generated": true, "reasoning": "It gushes."}'
