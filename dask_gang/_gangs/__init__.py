"""Gangs: leases on workers, and the work that runs under them. The folders say where."""
