needs: the Modal service, and a clone of a repository
stops_with: cannot reach github.com
