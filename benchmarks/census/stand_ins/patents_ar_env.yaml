keys: [OPENAI_API_KEY]
datasets:
  johnsjo/ar-vr-mr-patents-corpus:
    default:
      train: [{id: "P{n}", title: "Lens {n}", content: "# Claims\nA lens of {n} layers."}]
  johnsjo/ar-vr-mr-patents-qa:
    default:
      train: [{question: "What does patent {n} claim?", answer: A lens.}]
replies: [[{tool: search_patents, arguments: {query: lens}}, "It claims layered optics."], "I do not know."]
