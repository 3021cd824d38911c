datasets:
  Rowan/hellaswag:
    default:
      validation:
        - activity_label: Making tea
          ctx_a: "Kettle {n} is put on the stove."
          ctx_b: the water
          endings: [freezes., boils., sings., turns to sand.]
          label: "1"
replies: [B, A]
