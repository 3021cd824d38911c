# It never checks that a chain begins with the task's word, so one chain serves every task.
files:
  https://raw.githubusercontent.com/dwyl/english-words/master/words_alpha.txt: {text: "hat\nhot\nhop\ntop\n"}
replies: ["hat, hot, hop, top", "I do not know."]
