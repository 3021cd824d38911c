"""The parts of a chat format. Other packages use `rollout.chat_format`."""
