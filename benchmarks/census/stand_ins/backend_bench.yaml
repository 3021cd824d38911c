needs: dependencies that come from GitHub, and a GPU or the Modal service
