needs: its dataset, and a vLLM server that gives the log probabilities of a prompt
stops_with: ncp-synthetic-dataset
