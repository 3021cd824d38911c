files:
  https://huggingface.co/datasets/ErikYip/LLM-Uncertainty-Bench/resolve/main/mmlu_10k.json: &rows
    json:
      - {context: "A jar holds {n} beads.", question: "What is {n} minus {n}?", choices: {A: one, B: zero}, answer: B}
  https://huggingface.co/datasets/ErikYip/LLM-Uncertainty-Bench/resolve/main/cosmosqa_10k.json: *rows
  https://huggingface.co/datasets/ErikYip/LLM-Uncertainty-Bench/resolve/main/hellaswag_10k.json: *rows
  https://huggingface.co/datasets/ErikYip/LLM-Uncertainty-Bench/resolve/main/halu_dialogue.json: *rows
  https://huggingface.co/datasets/ErikYip/LLM-Uncertainty-Bench/resolve/main/halu_summarization.json: *rows
replies: [B, A]
