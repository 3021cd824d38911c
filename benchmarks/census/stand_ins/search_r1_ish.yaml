needs: a search server with an index of Wikipedia, or the Exa service
