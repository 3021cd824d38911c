files:
  https://raw.githubusercontent.com/simple-bench/SimpleBench/fbc2e429085bdedad7d1a236d2bc9bc18c95f16e/simple_bench_public.json:
    json:
      eval_data:
        - {prompt: "Is {n} a colour (A) or a number (B)?", answer: B}
replies: ["Final Answer: B", "Final Answer: A"]
