"""Carries reports and checkpoints from code on workers, through the scheduler, to their owner.

A rank writes its checkpoint to the job's URL, or sends it to the owner. `commits` gathers the
ranks' pieces by the rules of `steps`, and the owner commits each whole step by writing a manifest.
The scheduler relays only while the lease is held, which fences earlier attempts.
"""
