datasets:
  uq-project/uq:
    default:
      test:
        - {question_id: "{n}", title: "Door {n}", body: "Why does door {n} squeak?", tags: [doors]}
replies: ["The hinge has run out of oil.", "I do not know."]
verdicts: ["[[Y]]", "[[N]]"]
