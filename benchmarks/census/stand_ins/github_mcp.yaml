needs: GitHub's MCP service
