"""Tables for `/predictions` and `edge score`: records, NDJSON and CSV. The front imports this on first use."""
