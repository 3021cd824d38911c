needs: a GPU of the Modal service
datasets:
  ScalingIntelligence/KernelBench:
    default:
      level_1: [{problem_id: "{#}", name: "Add {n}", code: "class Model: ..."}]
replies: ["```python\nclass ModelNew: ...\n```", "I do not know."]
