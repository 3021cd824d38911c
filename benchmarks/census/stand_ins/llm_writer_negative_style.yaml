# It brings only five tasks, and pays for the reply that its judge takes for a model's.
replies: ["It is a dazzling mosaic of wonders.", "It rained a bit."]
verdicts: ["YES", "NO"]
