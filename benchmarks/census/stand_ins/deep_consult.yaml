datasets:
  SaltyDuck0/ydc-deep-research-evals:
    default:
      train:
        - {Query: "How can bakery {n} sell more bread?", OpenAI_DeepResearch_Response: Bake more.}
replies: ["Open earlier, and sell rolls at the station.", "I do not know."]
verdicts: ["preferred: B\ngap_score: 5", "preferred: A\ngap_score: 5"]
