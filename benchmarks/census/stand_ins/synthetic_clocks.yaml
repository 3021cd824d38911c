# It pastes each image into the prompt as base64 text, so the policy gets no image. These rows all give one prompt.
datasets:
  moondream/1M-synthetic-analog-clocks:
    default:
      train_0:
        - {image: none, time: "3:15:00", clock_params: '{"serial": {n}}', clock_coordinates: '{"x": 1}'}
replies: ["3:15:00", "9:45:00"]
