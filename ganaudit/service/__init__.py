"""The audit service: teams submit checkpoints, and the holdout never leaves the server.

A submission passes through `packing`, `client`, `api`, `upload` and `worker`, in that order.
`client`, `packing`, `messages` and `database` work without the `service` extra.
"""
