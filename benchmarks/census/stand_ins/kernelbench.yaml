needs: a GPU of the Modal service
