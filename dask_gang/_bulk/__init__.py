"""Moves large arguments and results between a client and its workers.

A large pickle is cut into *pieces*, and a message carries only a reference to them. The worker says
when it needs or has pieces, and the client, which has no server, does the moving: straight to the
worker if it can reach it, and else in chunks that the scheduler relays, a few at a time.
"""
