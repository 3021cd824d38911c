needs: the Modal service
