datasets:
  camelCase12/vpct-parquet:
    default:
      train: [{id: "{#}", image: "{image}", bucket: 1}]
