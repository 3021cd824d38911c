needs: a vLLM server that gives the log probabilities of a prompt
