needs: Docker and SWE-bench's container images
stops_with: docker.*returned non-zero
datasets:
  princeton-nlp/SWE-Bench_Lite:
    default:
      dev: [{instance_id: "some__lib-{n}", problem_statement: "Test {n} fails."}]
replies: ["I will look.\n```bash\nls\n```", "I do not know."]
