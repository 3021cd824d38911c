"""A local S3 server, and the variables that lead to it and nowhere else."""

import logging
import os
from contextlib import contextmanager
from unittest.mock import patch

import fsspec
import s3fs
from moto.server import ThreadedMotoServer

SECRET = "not-a-real-secret-key-12345"


@contextmanager
def local_s3():
    """Yields the store, which has the empty bucket `runs`, and its variables."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "not-a-real-key-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    try:
        with patch.dict(os.environ, variables):
            store = fsspec.filesystem("s3", use_listings_cache=False)
            store.mkdir("runs")
            yield store, variables
    finally:
        server.stop()
        s3fs.S3FileSystem.clear_instance_cache()
