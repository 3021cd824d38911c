"""`python -m support.two_nodes FOLDER`: a Ray cluster on loopback, until standard input closes.

Each node has one stand-in GPU and a store of its own. The second also has the resource `envs`.
"""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    try:
        for name, options in (("head", {"include_dashboard": False}), ("other", {"resources": {"envs": 1}})):
            os.environ["SKYVF_HOME"] = str(Path(sys.argv[1], name))
            cluster.add_node(num_cpus=2, num_gpus=1, object_store_memory=200 << 20, **options)
        print(f"address {cluster.address}", flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
