"""One record of each request, and all that is made from it: a log line, totals and spans."""
