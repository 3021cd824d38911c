files:
  https://huggingface.co/datasets/invocation02/seeclick-eval/resolve/main/screenspot_web.json:
    json: [{img_filename: page.png, instruction: "Press button {n}.", bbox: [0, 0, 4, 4]}]
  https://huggingface.co/datasets/invocation02/seeclick-eval/resolve/main/screenspot_imgs/page.png: {png: white}
