# Edge feeds each input from this output of the sequence's previous step, and with zeros at its start.
state:
  count: next_count
  total: next_total
# Loaded by its first request.
minWorkers: 0
