datasets:
  justus27/pydantic-adherance-test:
    default:
      train:
        - prompt: "Describe crate {n} in JSON, with a whole number as its size."
          verification_info: '{"model_name": "Crate", "pydantic_config": "from pydantic import BaseModel\nclass Crate(BaseModel):\n    size: int\n"}'
replies: ['{"size": 3}', '{"size": "large"}']
