files:
  https://codeload.github.com/lechmazur/generalization/zip/refs/heads/main:
    zip:
      generalization-main/pick/1.txt: {text: "Score each as a fruit.\n1. pear <<LEFTOVER>>\n2. brick"}
      generalization-main/pick/2.txt: {text: "Score each as a tree.\n1. oak <<LEFTOVER>>\n2. brick"}
      generalization-main/pick/3.txt: {text: "Score each as a bird.\n1. owl <<LEFTOVER>>\n2. brick"}
      generalization-main/pick/4.txt: {text: "Score each as a metal.\n1. tin <<LEFTOVER>>\n2. brick"}
      generalization-main/pick/5.txt: {text: "Score each as a fish.\n1. cod <<LEFTOVER>>\n2. brick"}
      generalization-main/pick/6.txt: {text: "Score each as a drink.\n1. tea <<LEFTOVER>>\n2. brick"}
      generalization-main/pick/7.txt: {text: "Score each as a tool.\n1. saw <<LEFTOVER>>\n2. brick"}
      generalization-main/pick/8.txt: {text: "Score each as a boat.\n1. canoe <<LEFTOVER>>\n2. brick"}
replies:
  - "<number>1</number><score>9</score>\n<number>2</number><score>1</score>"
  - "<number>1</number><score>1</score>\n<number>2</number><score>9</score>"
