"""The accounts at run time: what each adapter can do, who is admitted, and how fast it may send."""
