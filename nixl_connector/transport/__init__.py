"""Sockets, threads, NIXL and device copies: the I/O around the protocol."""
