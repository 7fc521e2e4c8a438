"""The control thread itself, in the scheduler's process, and its sockets to other engines."""
