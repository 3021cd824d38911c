needs: its questions from Git LFS, and the network in its sandbox to clone a repository
stops_with: pointer of Git LFS
