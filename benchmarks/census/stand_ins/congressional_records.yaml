needs: an embeddings API
