needs: its tasks from Git LFS, Chrome and the live web
stops_with: pointer of Git LFS
