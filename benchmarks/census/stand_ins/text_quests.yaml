needs: binary game files from GitHub
stops_with: Z-code file
