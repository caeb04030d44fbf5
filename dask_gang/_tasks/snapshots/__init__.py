"""Gives a child its function and arguments as they were at its `spawn`, wherever it runs.

The `copier` pickles the call and loads it again, so a copy is what ``Client.submit`` would make.
What cannot change, is large or cannot be pickled stays the parent's own object; `kinds` recognizes
such values by their type, and `snapshot` by trying to copy them. `memos` finds the containers
through which children share handles.
"""
