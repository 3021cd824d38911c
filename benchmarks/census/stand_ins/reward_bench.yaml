# It draws the right letter at random for each row, so the first reply is right on about half of them.
datasets:
  allenai/preference-test-sets:
    default:
      sums:
        - {id: "{#}", subset: sums, prompt: [{role: user, content: "What is {n} minus {n}?"}], chosen: "Zero.", rejected: "Nine."}
  allenai/reward-bench:
    default:
      filtered:
        - {id: "{#}", subset: products, prompt: "What is {n} times 0?", chosen: "Zero.", rejected: "Nine.", chosen_model: one, rejected_model: two}
replies: ["[[A]]", "[[Z]]"]
