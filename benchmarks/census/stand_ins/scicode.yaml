needs: a dependency that comes from GitHub, and an HDF5 file from Google Drive
