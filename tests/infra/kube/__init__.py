"""A Kubernetes control plane with no nodes, and what runs its pods in their place."""
