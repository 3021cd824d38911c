datasets:
  DatologyAI/legalbench:
    personal_jurisdiction:
      train: &rows
        - {text: "Shop {n} trades only in its home town. Can it be sued there?", answer: "Yes"}
      test: *rows
replies: ['\boxed{Yes}', '\boxed{No}']
