"""Decides where and when each call runs. It does no I/O, and is told the time.

Other packages may read its objects, but change them only by telling `Scheduler`, or its `health`
or `estimates`, what happened.
"""
