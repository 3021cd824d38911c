# An empty file is a valid SQLite database.
files:
  https://huggingface.co/datasets/seeklhy/OmniSQL-datasets/resolve/main/data.zip:
    zip:
      data/spider/database/shop/shop.sqlite: {text: ""}
      data/spider/dev.json:
        json:
          - {db_id: shop, question: "How many days has week {n}?", query: "SELECT 7"}
replies:
  - "<think>\nA constant.\n</think>\n<solution>SELECT 7</solution>"
  - "<think>\nA constant.\n</think>\n<solution>SELECT 8</solution>"
