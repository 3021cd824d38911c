# It asks Wikipedia for the links of each article that it visits. Here every article has the same two.
datasets:
  ljt019/wiki-race-2400:
    default:
      train: &races
        - {question: "Go from Pond {n} to River. Links: 1. River 2. Hill", info: {start_article: "Pond {n}", target_article: River}}
      test: *races
files:
  https://en.wikipedia.org/w/api.php:
    json: {query: {pages: {"1": {links: [{title: River}, {title: Hill}]}}}}
replies: ["<link>1</link>", "<link>9</link>"]
