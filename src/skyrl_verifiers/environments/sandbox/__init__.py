"""Make sandboxes for a worker, from outside its confinement. `worker.sandbox` is the other side.

A worker inherits one socket. To ask for something, it sends a new socket over that one, and on the new one a JSON line:

- `{"check": true}` asks whether any sandbox can run.
- `{"packages", "python"}` asks for a folder of Python packages, and is answered by `{"folder"}`.
- `{"image", "with_environment"}` asks for a sandbox, and is answered by `{"in_image"}`. The socket is then the
  sandbox's door, which `agent` describes. The sandbox ends when the door is closed, and so when the worker does.

Any of them may be answered by `{"error", "fatal"}`. No request names a path of this machine.
"""
