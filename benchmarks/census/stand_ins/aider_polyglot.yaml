needs: the Modal service, and a clone of a repository
