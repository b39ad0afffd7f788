"""What the end-to-end tests share. CONTRIBUTING.md gives an overview."""

from .needs import ROOT, TARGET, conda_env, prepared, shared_dir, unavailable
from .process import Process, Result, Word, children, run, start, wait_until
from .proxy import Launch, bare, cuse_nodes, proxied, workers
from .rdma import (
    ADDRESS,
    Rxe,
    cm_listening,
    listening,
    pair,
    perftest_by_cm,
    pingpong,
    resources,
    sent_packets,
    traffic,
)

__all__ = [
    "ADDRESS",
    "ROOT",
    "TARGET",
    "Launch",
    "Process",
    "Result",
    "Rxe",
    "Word",
    "bare",
    "children",
    "cm_listening",
    "conda_env",
    "cuse_nodes",
    "listening",
    "pair",
    "perftest_by_cm",
    "pingpong",
    "prepared",
    "proxied",
    "resources",
    "run",
    "sent_packets",
    "shared_dir",
    "start",
    "traffic",
    "unavailable",
    "wait_until",
    "workers",
]
