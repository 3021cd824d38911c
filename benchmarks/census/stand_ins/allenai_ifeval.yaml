datasets:
  allenai/RLVR-IFeval:
    default:
      train:
        - messages: [{role: user, content: "Greet visitor {n} in small letters."}]
          ground_truth: '{"func_name": "validate_lowercase"}'
          constraint: Use small letters.
          constraint_type: case
replies: [hello there, HELLO THERE]
