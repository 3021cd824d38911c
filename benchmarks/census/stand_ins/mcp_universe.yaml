needs: a clone of a repository, and MCP servers that reach the web
