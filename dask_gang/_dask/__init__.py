"""Every use of Dask's private names, except those of dataframes, which are in `_data._dask`.

`patches` has the table of what each feature needs. The list below says why each name is wrapped.
Unless it says otherwise, a wrapper passes the calls of other code through unchanged.

On a client:

- ``Client._graph_to_futures`` marks the graphs that are submitted in a gang's block.
- ``Client.sync``, which is ``SyncMethodMixin.sync``, lets a gang's task give up its slot when it
  waits, a ``@task`` park, a stopped host wake, and Ctrl-C end an XGBoost fit.
  ``distributed.actor.sync`` and ``as_completed.__next__`` park too.
- ``Future.__await__``, ``ActorFuture.__await__`` and ``as_completed.__anext__`` work on the event
  loop that a ``@task`` has for itself.
- ``FutureState.wait`` tells an exclusive gang what its block waits for.
- ``distributed.client._wait`` lets ``distributed.wait`` wait for our futures, which it would take
  for finished values. It stays for good, since a future may outlive its client.
- The ``set`` method of a watched future's event calls our listeners, which saves an asyncio task.
  It is restored when that future is done.
- The methods of ``distributed.MultiLock`` give it an owner, and make it a turn in a gang.
- ``Client._close`` wakes our waiters before the loop stops, and fails the watched actor calls that
  Dask would leave pending. ``Client.close`` lifts its time limit while a job is being handed over
  or a gang's processes end. Only clients that use us have these two.
- ``_calculate_divisions`` is kept from reading data while ``distribute``, on the same thread, tries
  candidates for the dataframe that an array was made from.

On a worker:

- ``Worker.execute`` tells when a task's code has stopped and which gang it is in, runs a ``@task``
  on a carrier, and counts slots. For other tasks it sets two context variables.
- ``Worker.actor_execute``, and ``submit`` of the actors' thread, run a Dask actor's methods in its
  gang's block. They set one context variable.
- ``secede``, and ``rejoin`` within Dask, do nothing in a task that we have already seceded.
- The ``free-keys`` handler tells a running ``@task`` that it was cancelled.

On the scheduler:

- The ``multi_lock_*`` handlers and the stock extension's timeout step make one queue of all locks.
- ``Scheduler._create_taskstate_from_graph`` notes which gang and task a graph comes from.
- ``adaptive_target`` asks for the workers that gangs and pools need, and ``check_idle`` counts
  ranks and actors as activity. For Dask Gateway, one entry at the end of ``transition_log`` has the
  time of that activity.
- ``retire_workers`` and ``restart_workers`` give jobs and trials notice first, and spare a worker
  that Gateway chose before a gang got it.
- ``workers_to_close`` shows which workers go together, and no gang gets one in the half second
  after it was named. The ``retire_workers`` handler waits for the worker's trees of ``@task``.
- ``add_resources``, ``remove_plugin`` and the ``unregister_worker_plugin`` handler tell us what
  Dask does not tell a plugin.
- Only while a gang uses resources, ``valid_workers`` and the workers' ``_next_ready_task`` keep
  tasks off those.
- Only while there is an exclusive gang, ``check_idle_saturated``, ``is_rootish`` and two
  ``decide_worker_*`` methods keep tasks off it. ``_check_unrunnable_task_timeouts`` then does not
  count the wait for it, and the shuffle's ``_calculate_worker_for`` avoids it.

For clusters whose processes differ:

- ``Scheduler._task_to_msg`` makes a task fail if its worker cannot unpickle it, where Dask would
  end the worker. It acts only for workers without the plugin or with another Python.
- ``Client._ensure_connected``, and ``_graph_to_futures`` of a client whose scheduler has another
  Python, refuse a ``@task`` that holds bytecode. Defining or unpickling a ``@task`` wraps these and
  ``_task_to_msg`` for good, since there may be no plugin yet.

In Python itself:

- ``_signal.signal``, on workers, has the main thread set a handler for a thread that is unpickling
  a call.
- ``sys._current_frames``, on Python 3.11.0 to 3.11.11 and for good, runs without garbage
  collection, which can deadlock there with the start of a thread.

A child process replaces these for its whole life:

- ``get_worker`` in ``distributed.client``, ``actor`` and ``semaphore``, and the default of
  ``_worker_cvar``, so that Dask's tools act as on a client and every thread finds that client.
- cloudpickle's ``_class_setstate`` and ``_function_setstate``, to put the script's definitions into
  the child's ``__main__``.
"""
