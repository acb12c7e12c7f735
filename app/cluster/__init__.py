"""Lets several replicas act as one, through Valkey or Redis."""
