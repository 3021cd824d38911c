needs: tiktoken's vocabulary, which it downloads and checks by its hash
stops_with: cannot reach openaipublic
