"""Lets several replicas act as one, through Valkey or Redis."""

from importlib.util import find_spec

from app.settings import SettingsError

if find_spec("redis") is None:
    raise SettingsError("cluster.url needs the redis package; install Corral as '.[cluster]'")
