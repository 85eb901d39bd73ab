"""`request_id`: a batch runs at most once, however often it is sent and whoever dies.

A later attempt runs the batch from its start, and each call that has a past gets that in place of
a run. The past comes from the store and from the caller, which knows its own tools best.
"""
