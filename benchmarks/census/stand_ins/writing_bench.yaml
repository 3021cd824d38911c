# `index` is the place of the row whose checklist is used, counted from 1.
files:
  https://raw.githubusercontent.com/X-PLUG/WritingBench/refs/heads/main/benchmark_query/benchmark_all.jsonl:
    jsonl:
      - {index: 1, lang: en, domain1: Signs, domain2: Doors, query: "Write a sign for door {n}.", checklist: [{name: Politeness}]}
replies: ["Kindly close this door behind you.", "Shut it."]
verdicts: ['{"score": 9, "reason": "Polite."}', '{"score": 2, "reason": "Curt."}']
