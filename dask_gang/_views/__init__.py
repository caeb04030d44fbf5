"""Shows what the cluster holds and waits for.

`scheduler` keeps the history and serves it as reports, a page, metrics and events. `client` asks
for the reports. Both read them into the objects of `model`, which are drawn as tables or a `chart`.

The page refreshes every second, or less often if the scheduler is slow, and stands still while it
is paused or text is selected. It says within a few seconds when the scheduler stops answering. A
search covers all that the scheduler remembers, and the page says how much its limits and its time
filter hide. A holder or waiter that has used a retry is amber, or red after a stall. On a narrow
screen each row is a block, so that nothing needs scrolling sideways.

A gang's view has its latest error, with the traceback if that is among the scheduler's last 100. If
the gang is among the last 100 to print, it also has its processes' last 100 lines.

A job's view lasts for as long as ``jobs()`` lists the job, but has no timeline for a job that ran
under an earlier scheduler. The ids of the job's gangs and runs redirect to it. It has curves of the
first 12 numbers that rank 0 reports, each thinned to 256 points. An integer that never falls, such
as a step, gets no curve. A dashed line marks a resumption. The output is the log's last 200 lines.
"""
