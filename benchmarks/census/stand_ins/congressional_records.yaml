keys: [OPENAI_API_KEY]
datasets:
  bhoy/congressional-records:
    default:
      train: [{record_id: day-one, content: "The house spoke of bridges.", date: "2020-01-01"}]
  bhoy/congressional-qa:
    default:
      train: [{question: "What was topic {n}?", answer: Bridges., record_id: day-one, source_file: day-one.txt}]
replies: [[{tool: search_records, arguments: {query: topic}}, "They spoke about river crossings."], "I do not know."]
