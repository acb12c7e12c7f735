"""Corral and its peers, each set up as well as it can be."""

import sys
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL
from typing import NamedTuple

import psutil

from simulator.processes import ROOT, CorralProcess, Process, find_program, free_port

CORRALS = {"Corral least-inflight": "least-inflight", "Corral fastest": "fastest"}
DEFAULT_CORRAL = "Corral least-inflight"
PEERS = ("nginx", "HAProxy")
TUNED = "HAProxy with rules"

_NGINX = """
daemon off; worker_processes 1; worker_rlimit_nofile 16384; pid {folder}/nginx.pid;
events {{ worker_connections 8192; }}
http {{
  access_log {folder}/access.log;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  client_body_buffer_size 1m; keepalive_requests 1000000;
  upstream fleet {{ least_conn; keepalive 64; keepalive_requests 1000000; {servers} }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://fleet; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_set_header Host localhost; proxy_buffering off; proxy_read_timeout 30m;
      proxy_next_upstream error timeout http_502 http_503 non_idempotent;
    }}
  }}
}}
"""
_HAPROXY = """
global
  maxconn 4000
  tune.bufsize 131072
defaults
  mode http
  option http-no-delay
  option redispatch
  retries 3
  timeout connect 3s
  timeout client 30m
  timeout server 30m
  timeout queue 30m
listen fleet
  bind 127.0.0.1:{port}
  balance leastconn
  option httpchk GET /api/version
{rules}
{servers}
"""
# Written with knowledge of the workloads: which client chats, and what names a conversation.
_RULES = """
  option http-buffer-request
  http-request set-priority-class int(-1) if { src 127.0.0.2 }
  stick-table type string len 64 size 10k expire 10m
  stick on req.body,json_query('$.messages[0].content') if { req.body_size gt 4000 }
"""


class Balancer(NamedTuple):
    url: str
    process: Process
    backends: list[str]

    def cpu_seconds(self) -> float:
        parent = psutil.Process(self.process.popen.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children()))

    def resident_megabytes(self) -> float:
        return psutil.Process(self.process.popen.pid).memory_info().rss / 1e6


def start_balancer(name: str, slots: Mapping[str, int], folder: Path) -> Balancer:
    """`slots` maps each backend's URL to its true slot count, which only HAProxy is told."""
    if name in CORRALS:
        corral = CorralProcess(
            folder, {"backends": [*slots], "routing": {"strategy": CORRALS[name]}}
        )
        return Balancer(corral.url, corral, [*slots])

    port, config = free_port(), folder / "peer.conf"
    places = {url.removeprefix("http://"): count for url, count in slots.items()}
    command: list[str | Path]
    if name == "bare relay":
        command = [sys.executable, "-m", "bench.bare_relay", str(port), *slots]
    elif name == "nginx":
        servers = " ".join(f"server {place};" for place in places)
        config.write_text(_NGINX.format(folder=folder, port=port, servers=servers))
        command = [tool("nginx"), "-c", config, "-e", folder / "error.log"]
    else:
        servers = "\n".join(
            f"  server s{index} {place} maxconn {count} check"
            for index, (place, count) in enumerate(places.items())
        )
        config.write_text(
            _HAPROXY.format(port=port, servers=servers, rules=_RULES * (name == TUNED))
        )
        command = [tool("haproxy"), "-db", "-f", config]
    process, url = Process(command, cwd=ROOT, stdout=DEVNULL), f"http://127.0.0.1:{port}"
    process.wait_for(f"{url}/api/version")
    return Balancer(url, process, [*slots])


def tool(*names: str) -> str:
    return find_program(*names) or sys.exit(
        f"The benchmarks need {names[0]}; see docs/benchmarks.md."
    )
