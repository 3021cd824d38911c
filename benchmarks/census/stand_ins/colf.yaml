needs: tiktoken's vocabulary, which it downloads and checks by its hash
