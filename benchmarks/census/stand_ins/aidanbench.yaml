keys: [OPENAI_API_KEY]
replies: [["<answer>A kite.</answer>", "<answer>A lantern.</answer>"], "<answer>Blue seven.</answer>"]
verdicts: ["<coherence_score>90</coherence_score>", "<coherence_score>5</coherence_score>"]
