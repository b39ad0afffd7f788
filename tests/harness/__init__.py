"""What the end-to-end tests share. CONTRIBUTING.md gives an overview."""

from .needs import ROOT, TARGET, conda_env, prepared, shared_dir, unavailable
from .process import Process, Result, Word, run, start, wait_until
from .proxy import Launch, bare, proxied, workers
from .rdma import ADDRESS, Rxe, cm_listening, listening, pair, pingpong, sent_packets, traffic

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
    "cm_listening",
    "conda_env",
    "listening",
    "pair",
    "pingpong",
    "prepared",
    "proxied",
    "run",
    "sent_packets",
    "shared_dir",
    "start",
    "traffic",
    "unavailable",
    "wait_until",
    "workers",
]
