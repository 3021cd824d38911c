datasets:
  GaussMath/GAUSS:
    default:
      train:
        - problem_name: "Difference {n}"
          problem_statement: "What is {n} minus {n}?"
          standard_solution: zero
          category: 1a
          rubric: One point for the right number.
          total_score: 1
replies: ["The two cancel and leave zero.", "I do not know."]
verdicts: ["FINAL_SCORE: 1.0", "FINAL_SCORE: 0.0"]
