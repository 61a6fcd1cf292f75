"""Which process handles an account or a session: one alone (`placement`), or several on PostgreSQL (`cluster`).

Three mechanisms keep two processes from doing the same work.

**A claim** says who has one inbox or outbox row in memory. It sets the row's `holder` and adds one to its `claims`,
in a single UPDATE that also returns the row. So no row is handed out twice, and `claims > 1` tells the new holder
that an earlier one may have got halfway. Claimed rows are passed on in `Commit.then` callbacks, never after an
`await`: callbacks run in commit order and cannot be cancelled, so no row is overtaken, or claimed and then forgotten.

**A lease** says who may claim. A gateway that is alone on its store needs none, and takes every row that is not its
own. With several nodes, the `leases` table gives each of these to one node:

- An account, for as long as the node lives and has it in its settings. That node receives for the account and claims
  all its outbox rows, so one process keeps its replies in order and within the platform's rates.
- A session, while it has unfinished rows. That node claims its inbox rows, so its turns run one at a time.

A lease has no expiry of its own. It lasts as long as its node's row in `nodes`, which every write of that node
renews. Once that row has expired, any other node deletes it, and then frees the node's leases and claims.

**Fencing** stops a node that only seemed dead, such as one that was paused, from going on after that:

- It cannot write. `PostgresStore` begins each write transaction by updating the node's own row. If the row is gone,
  the transaction does not run, `store.fenced` is set, and the commit's future never ends. The same row lock means that
  a node cannot be removed in the middle of a transaction.
- It does not send. A platform knows nothing of leases, so `NodeLease.confirm` is awaited before each call to one. It
  passes at once only while half of the lease is left. Otherwise it writes first, and so meets the check above.

What remains is a node that is paused between `confirm` and its send. That one message may show twice.

When you change this package, keep these rules:

- Free a node's leases and claims only on the condition that its row in `nodes` is gone, tested in the same statement.
- Release a session's lease only on the condition that it has no open row, tested in the same statement.
- Put no other wait between `confirm` and the call to the platform.
- Never rely on a notification, which is lost with its connection. Each heartbeat wakes every watcher.
"""
