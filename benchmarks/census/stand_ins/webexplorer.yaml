needs: the Serper and Jina services
