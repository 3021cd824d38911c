needs: binary game files from GitHub
