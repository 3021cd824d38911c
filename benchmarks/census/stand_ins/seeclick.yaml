images: true
files:
  https://huggingface.co/datasets/invocation02/seeclick-eval/resolve/main/screenspot_web.json:
    json: [{img_filename: page.png, instruction: "Press button {n}.", bbox: [0, 0, 4, 4]}]
  https://huggingface.co/datasets/invocation02/seeclick-eval/resolve/main/screenspot_imgs/page.png: {png: white}
replies: ["<think>At the top left.</think>(2, 2)", "<think>At the far corner.</think>(7, 7)"]
