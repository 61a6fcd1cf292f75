"""The one way in: from an adapter's event to the turn that answers it.

An event passes through these modules, in this order:

1. `receivers` runs the adapter, which calls `inbox`. That asks `admission`, and commits the event to the store.
2. `sessions` finds the event's `session`, which only holds state: two queues, the history and the running run.
3. `arrivals` acts on a stop or an approval at once, and bounds the session's backlog.
4. `loops` works through the two queues. The first loop gives each event to `intake`, and the second to `turns`.

Every row ends in one commit that stores its outcome, together with whatever its handling wrote. `rejections` ends
those that are refused or have failed. `assembly` builds all of these objects. Higher layers add their own
work through `task_kinds`.
"""
