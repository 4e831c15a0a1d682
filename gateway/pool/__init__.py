"""The gateway's side of the mesh: connections, routing and failover."""
