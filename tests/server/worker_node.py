"""A worker node on loopback, until it is killed: worker_node.py ADDRESS CPUS RESOURCES AGENT_PORT.

`ray start --address` insists on a setting under which Ray asks a public DNS server for its own address.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    options = RayParams(
        gcs_address=sys.argv[1],
        node_ip_address="127.0.0.1",
        num_cpus=int(sys.argv[2]),
        num_gpus=0,
        resources=json.loads(sys.argv[3]),
        object_store_memory=200 * 2**20,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=int(sys.argv[4]),
        include_log_monitor=False,
    )
    node = Node(options, head=False)
    print("The node has started.")
    signal.pause()
