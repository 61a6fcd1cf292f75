"""Work that no chat message starts: cron, heartbeat, background commands and subagents.

Each run is a task in the inbox, so it is as durable as a message. A job goes this way:

1. `jobs` checks it, and `job_table` stores it as an `entry` with its first due time.
2. `timer` finds it due. In one commit it queues a task and stores the next due time.
3. `cron` handles that task in the job's own session, once `rights` has checked the person who made the job.
4. `reports` waits until what it sent has been delivered, and records how it ended.

`service.Schedule` builds these parts and registers them with the layers below.
"""
