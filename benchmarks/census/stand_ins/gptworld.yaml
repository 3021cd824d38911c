# It makes one task, from the first row of its difficulty, however many rows there are.
datasets:
  wambosec/gptworld-levels:
    default:
      train:
        - {difficulty: easy, boundary: [2, 5], init: [0, 0], key: [0, 2], flag: [0, 4], walls: [[1, 1]], min_actions: 3}
replies:
  - |-
    <function>
    def my_example():
        b = Game(init=(0, 0), flag=(0, 4), walls=[(1, 1)], boundary=(2, 5), key=(0, 2))
        p = move(b, "R", (0, 0))
        p = move(b, "Pickup", p)
        p = move(b, "R", p)
        return b
    </function>
  - "I do not know."
