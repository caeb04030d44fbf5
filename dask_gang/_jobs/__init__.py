"""Jobs: a function that runs on one gang after another, until it is done or has no retry left.

`scheduled` runs the table of `life` for one job, with one method for each effect. On the client, a
`JobLease` says when the job's futures have finished, supplies large values and stores checkpoints.
A trial runner asks the same table whether a trial restarts, but finds the gangs itself and keeps
them from one trial to the next. So a trial neither grows nor waits for a named worker.

A detached job is the same `ScheduledJob` with another owner. The scheduler fetches the call, its
pieces and its snapshot from the client, and writes them to its `disk`. A `keeper` then takes the
client's place, and has the first member of each attempt open a `clerk` for what needs unpickling.

Every job has a `dossier` with its record, curves and log. A client's `Watcher` hears of each change
of a record, and its `RemoteJob` fetches the rest on demand. A driver is a job of one rank in a
child, whose worker `drivers` chooses.
"""
