"""The files of an experiment, in format version 3. They live on the client.

- ``journal.msgpack`` has a header, and then one record for each event.
- ``checkpoints/trial-<id>-step-<n>-<random>.pickle`` is the pickle of what ``save()`` returned or a
  function reported.
- ``lock`` is empty. A runner holds a file lock on it, which ends with its process.

With a ``checkpoint_path``, the folder ``checkpoints`` is at
``<checkpoint_path>/<id of the experiment>/`` instead, beside an empty file ``experiment`` that
shows it to be the right storage. To move an experiment, copy the folder. Two copies of a journal
that has a ``checkpoint_path`` would delete each other's checkpoints, so copy those too and restore
with the new URL.

A record is written before the runner acts on it, so killing the process loses none. A checkpoint is
stored whole, under a new name, before its record is added, and the one that it replaces is deleted
only after that record is synced. A power cut can lose the records since the last such sync, and
those steps run again. An ended trial keeps its checkpoint only while it is among the ``keep_best``
best, or if the time budget or a lost worker ended it, and no record marks the deletion. A file that
no record names is deleted when the next runner begins.

``restore`` deals with damage as follows. A refusal is a `JournalError`, and changes no file.

- If the journal ends within a record, or with zeros in place of one, it opens without that record,
  which is cut off before the next write.
- A wrong checksum or a record that makes no sense is refused, with its byte. Cutting a copy of the
  file there keeps the records before it, and ``retry_errors=True`` restarts the trials whose
  checkpoints of that time are gone.
- A newer version is refused, and so is a folder that another runner uses.
- If the checkpoint of an unfinished trial is missing or damaged, the results can be read, and
  ``run`` raises `CheckpointError` when the trial is to go on. With ``retry_errors=True`` it
  restarts at step 1 instead; at a URL, delete a damaged file first.
- A missing checkpoint of one of the best ended trials is logged, and a damaged one raises
  `CheckpointError` when it is read. So does storage that is out of reach.

A runner checks before each record, and when it ends, that the file is as it left it. It goes on
with an equal copy, as a sync tool makes, and otherwise raises.
"""
