# Only the first reply reaches the judge. Neither searches the mail, whose database is built by hand.
datasets:
  corbt/enron_emails_sample_questions:
    default:
      train: &rows
        - question: "Where is meeting {n}?"
          answer: The library.
          message_ids: ["mail-{n}"]
          inbox_address: desk@example.org
          query_date: "2020-01-01"
      test: *rows
replies:
  - {tool: return_final_answer, arguments: {answer: "It is held in the library.", sources: []}}
  - "I could not find it."
verdicts: ['{"thinking": "They agree.", "accept": true}', '{"thinking": "They agree.", "accept": true}']
