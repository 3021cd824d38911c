datasets:
  Eureka-Lab/PHYBench:
    default:
      train:
        - {content: "Cart {n} moves at speed v for a time t. How far does it go?", answer: "v t"}
replies:
  - "<think>\nSpeed times time.\n</think>\n\\boxed{v t}"
  - "<think>\nA guess.\n</think>\n\\boxed{7}"
