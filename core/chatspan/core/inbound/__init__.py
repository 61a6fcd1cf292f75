"""The one way in: access, the inbox, intake, and each session's queue of turns."""
