"""Did it help? The sequential test, the audit of a candidate, and the ledger of all trials."""
