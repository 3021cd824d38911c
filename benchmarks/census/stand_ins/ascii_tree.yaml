datasets:
  kalomaze/ascii-tree-mix-it1:
    default:
      train:
        - prompt: "Draw tree {n}: a folder box that holds a.txt."
          verification_info: '{"ground_truth": "box\n  `--a.txt"}'
replies: ["<ascii_formatted>\nbox\n  `--a.txt\n</ascii_formatted>", "I do not know."]
