"""Calls to Anthropic's Messages API and OpenAI's Responses API, each put as the chat completion that it means."""
