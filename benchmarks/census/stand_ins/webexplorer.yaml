needs: the Serper and Jina services
stops_with: SERPER_API_KEY
