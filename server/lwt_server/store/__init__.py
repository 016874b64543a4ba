"""The database of sessions, responses and snapshots. All SQL is here."""
