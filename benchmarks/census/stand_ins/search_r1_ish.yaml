needs: its dataset, and a search server with an index of Wikipedia or the Exa service
stops_with: hotpot_qa
