from chatspan.core.admin.session_tasks.links import live_key as live_key
