# The replies leave out `search_titles`, the one tool that calls an embeddings API.
datasets:
  Alleinzellgaenger/sherlock-holmes-corpus:
    default:
      train:
        - {id: umbrella, title: The Lost Umbrella, content: The umbrella lay under the stairs.}
  Alleinzellgaenger/sherlock-holmes-qa:
    default:
      train:
        - {question: "Where did searcher {n} find the umbrella?", answer: Under the stairs.}
replies:
  - "It was found beneath the staircase."
  - [{tool: read_story, arguments: {story_id: umbrella}}, "I could not tell."]
verdicts: ["yes", "no"]
