# Its default is a dummy that gives one task ten times.
args: {env_name: calculator}
datasets:
  openai/gsm8k:
    main:
      test:
        - {question: "What is {n} plus 7, minus {n}?", answer: "#### 7"}
replies:
  - [{tool: calculator, arguments: {expr: "3 + 4"}}, {tool: submit_answer, arguments: {answer: "7"}}]
  - {tool: submit_answer, arguments: {answer: "8"}}
