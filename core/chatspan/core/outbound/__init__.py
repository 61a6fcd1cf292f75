"""Everything that the gateway sends leaves through this package.

A reply is first stored, in the caller's own commit:

- `dispatch` takes it in, and `guards` runs the outbound hooks and masks secrets (`texts`).
- `parts` cuts each payload into messages that fit the channel, with its `files` and `buttons` (see `sdk._layout`).
- `outbox` adds the resulting `item` to the commit.

Once that commit is made, the reply is sent, with a `send_job` holding its state:

- `lanes` keeps each chat's replies in order.
- `part_sender` sends the parts one by one, and simplifies those that the platform refuses.
- `retries` repeats a single call until it works.
- `ending` marks the row as done, dead or dropped (`dropping`), and `history_notes` keeps the history in line with that.

Only `preview` and `typing` bypass the outbox. They are never stored or retried.
"""
