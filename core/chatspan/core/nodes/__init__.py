"""Which process handles an account or a session: one alone, or several on PostgreSQL."""
