images: true
datasets:
  camelCase12/vpct-parquet:
    default:
      train: [{id: "{#}", image: "{image}", bucket: 1}]
replies: ["\\boxed{1}", "\\boxed{3}"]
