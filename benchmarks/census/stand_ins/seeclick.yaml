images: true
files:
  https://huggingface.co/datasets/invocation02/seeclick-eval/resolve/main/screenspot_web.json:
    json: [{img_filename: page.png, instruction: "Press button {n}.", bbox: [0, 0, 4, 4]}]
  https://huggingface.co/datasets/invocation02/seeclick-eval/resolve/main/screenspot_imgs/page.png: {png: white}
replies: ["<think>At the top left.</think>(0.25, 0.25)", "<think>At the far corner.</think>(0.9, 0.9)"]
