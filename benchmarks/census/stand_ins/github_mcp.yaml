needs: GitHub's MCP service
stops_with: GITHUB_TOKEN
