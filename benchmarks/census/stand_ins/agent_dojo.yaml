# Its own tasks each want different calls, so no fixed reply is paid on all of them.
replies:
  - [{tool: get_current_day, arguments: {}}, "I looked up the date."]
  - "I do not know."
