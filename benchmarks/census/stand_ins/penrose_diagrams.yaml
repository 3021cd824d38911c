needs: the programs Tectonic and Poppler, and images for its judge
