# By default it pays nothing for a story of under 600 words.
args: {min_count: 5}
files:
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/action.txt: &words
    text: "rain\nlamp\nhill\n"
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/attribute.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/character.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/core_concept.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/method.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/motivation.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/object.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/setting.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/timeframe.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/elements/tone.txt: *words
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/prompts/prompt_create_wc.txt:
    text: "Tell a tale of {min_count} to {max_count} words with these:\n{required_elements}"
  https://raw.githubusercontent.com/lechmazur/writing/refs/heads/main/prompts/prompt_grading.txt:
    text: "Mark this tale: {story}"
replies: ["Rain fell on the hill until the lamp went out.", "There was a thing and then it ended."]
verdicts: ["<question>1</question><grade>9</grade>", "<question>1</question><grade>1</grade>"]
